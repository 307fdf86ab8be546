"""The paper's learning rates, and its losses for the runs that follow its recipe."""

import math
from collections.abc import Iterable
from typing import Any

from eftdist.config_files import shipped
from eftdist.models.shapes import Shape
from eftdist.optim.rules import RULES, Hyper, Rule
from eftdist.run.config.settings import Settings

_OWN_OPTIMIZER_LR = 1e-3
# The default schedule ends at a tenth of its peak, so this is about where a trained model left off.
TRAINED_MODEL_SHARE = 0.1


def fine_tuning_lr(parent: dict[str, Any]) -> float:
    """Gives the peak rate of a fork, or of a branch or a stage that begins to learn chats. `parent` is the stored
    settings of the run that it goes on from. A parent that was itself fine-tuned has the lower rate already."""
    was_fine_tuned = parent.get("fork_from") or (parent.get("chat_template") and parent.get("schedule_start"))
    if was_fine_tuned:
        return parent["lr"]
    return float(f"{parent['lr'] * TRAINED_MODEL_SHARE:g}")


def _nearest(model: str | Shape, presets: Iterable[str]) -> str:
    from eftdist.models.spec import body_size  # late: a report needs this module's losses, and no transformers

    size = body_size(model)
    return min(presets, key=lambda preset: abs(math.log(body_size(preset) / size)))


def _tuned_lr(model: str | Shape, rule: Rule) -> tuple[float, str]:
    table = shipped("rates.yaml")[rule.name]
    nearest = _nearest(model, table)
    return table[nearest], f"the default for {rule.name} on {nearest}" + ", the nearest size" * (nearest != model)


def default_lr(model: str | Shape, rule: Rule, h: Hyper) -> tuple[float, str | None]:
    """Gives the learning rate, and says where it comes from unless the paper has it for this model and optimizer."""
    if rule is not RULES.get(rule.name):
        return _OWN_OPTIMIZER_LR, f"a guess, as {rule.name} is your own optimizer"
    if rule.name not in shipped("paper.yaml")["lr"]["llama-60m"]:
        return _tuned_lr(model, rule)
    name, divisor = rule.name, 1.0
    if rule.in_sign_limit(h) and "p1" in rule.reads:
        name, divisor = "signum" if rule.state else "signsgd", h.c1 + h.c2
    table = {size: rates[name] for size, rates in shipped("paper.yaml")["lr"].items() if name in rates}
    nearest = _nearest(model, table)
    origin = f"the paper's for {name} on {nearest}" + (", the nearest size that it gives" if nearest != model else "")
    origin += f", divided by c1 + c2 = {divisor:g}" if divisor != 1 else ""
    return table[nearest] / divisor, None if (nearest, name) == (model, rule.name) else origin


def published(settings: Settings, source: str, tokenizer: str) -> dict[int, dict[str, float]]:
    """Gives the paper's `train` and `validation` loss by step, if this run follows its recipe. Ranks, exchange,
    look-ahead, precision and seed may differ, since their effect is what a user wants to compare with the paper."""
    paper, defaults = shipped("paper.yaml"), Settings()
    losses = paper["losses"].get(settings.model, {}).get(settings.opt) if isinstance(settings.model, str) else None
    if not losses or (source, tokenizer) != ("c4", "t5") or settings.lr != paper["lr"][settings.model][settings.opt]:
        return {}
    rule = RULES[settings.opt]
    same = ["seq_len", "pack", "steps", "batch_size", "clip", "schedule", "fork_from", "rest_opt", "no_decay"]
    same += ["min_lr", "decay_steps", "schedule_start", "mix", "lr_factors", "init"]
    expected = {name: getattr(defaults, name) for name in same} | {"warmup": defaults.steps // 10}
    expected |= {name: getattr(rule.hyper(), name) for name in rule.reads if name != "lead"}
    changed = {name for name, value in expected.items() if getattr(settings, name) != value}
    if changed == {"p2"} and (settings.model, settings.opt) == ("llama-60m", "eftom"):
        return {step: {"validation": loss} for step, loss in paper["eftom_by_p2"].get(settings.p2, {}).items()}
    if changed:
        return {}
    return {step: {kind: losses[kind][index] for kind in losses} for index, step in enumerate(paper["steps"])}
