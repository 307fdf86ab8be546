"""From defaults, the paper's recipe, a config file and flags, in that order, to checked settings."""

import importlib.util
from dataclasses import replace
from pathlib import Path

from eftdist.checkpoint.format import find_weights, saved_steps
from eftdist.checkpoint.run_folder import RunFolder
from eftdist.cluster.hardware import Machine
from eftdist.config.overrides import (
    Values,
    as_settings,
    given_values,
    merge,
    read_config,
    refuse_code_from_files,
    with_prepared,
)
from eftdist.config.paper import default_lr
from eftdist.config.rule_files import load_rule, rule_settings
from eftdist.config.settings import Settings, flag
from eftdist.data.cache import is_prepared
from eftdist.errors import BadInput
from eftdist.exchange.sharded import choose_exchange, default_lead, momentum_warning
from eftdist.models.shapes import find_model, model_label
from eftdist.optim.rules import HYPER_NAMES
from eftdist.reporter import Reporter
from eftdist.train.job import check_unchanged, mathematics


def _from_fork(values: Values, reporter: Reporter) -> Values:
    """The weights bring their shape and, unless another is named, their tokenizer."""
    weights = find_weights(Path(values["fork_from"]), reporter)
    inherited = {"model": find_model(str(weights))}
    if not is_prepared(values.get("data", "")):
        inherited["tokenizer"] = str(weights)
    return inherited | values | {"fork_from": str(weights)}


def _with_rule(settings: Settings, several_ranks: bool, reporter: Reporter) -> Settings:
    rule, given = load_rule(settings.opt), rule_settings(settings)
    if unused := [flag(name) for name in given if name not in rule.reads and given[name]]:
        reporter.warn(f"{rule.name} has no use for {', '.join(unused)}")
    given = {name: value for name, value in given.items() if name in rule.reads}
    try:
        h = rule.hyper(**given)
        ours = settings.engine == "accelerate"
        exchange = choose_exchange(settings.exchange, rule, h, 2 if several_ranks and ours else 1)
    except ValueError as error:
        raise BadInput(str(error)) from error
    if settings.exchange == "auto" and several_ranks:
        why = "the update is signs already" if exchange == "onebit" else "the rule runs exactly; onebit sends far less"
        reporter.note(f"--exchange auto chose {exchange}" + (f": {why}." if ours else "."))
    if warning := momentum_warning(exchange, rule):
        reporter.warn(warning)
    h = replace(h, lead=given.get("lead", default_lead(exchange, rule)))
    lr, origin = (settings.lr, None) if settings.lr else default_lr(settings.model, rule, h)
    if origin:
        reporter.note(f"The learning rate {lr:g} is {origin}.")
    hyper: Values = {name: getattr(h, name) if name in rule.reads else None for name in HYPER_NAMES}
    return replace(settings, exchange=exchange, lr=lr, **hyper)


def _require_extra(extra: str, asked_by: str) -> None:
    if not importlib.util.find_spec(extra):
        raise BadInput(f"{asked_by} needs a package that is not installed: pip install {extra}")


def _with_engine(settings: Settings) -> Settings:
    if settings.engine != "deepspeed":
        if settings.zero_stage:
            raise BadInput("--zero-stage needs --engine deepspeed")
        return settings
    refused = {
        f"--exchange {settings.exchange}": settings.exchange != "dense",
        f"--opt {settings.opt}": load_rule(settings.opt).gain is not None,
        "--precision bf16-pure": settings.precision == "bf16-pure",
        "--diagnostics": settings.diagnostics,
    }
    for what in (what for what, asked in refused.items() if asked):
        raise BadInput(f"DeepSpeed's ZeRO cannot run {what}; --engine accelerate can")
    _require_extra("deepspeed", "--engine deepspeed")
    return replace(settings, zero_stage=settings.zero_stage or 1)


def resolve(config: str | None, flags: Values, machine: Machine, several_ranks: bool, reporter: Reporter) -> Settings:
    """`flags` are parsed values. With `resume`, the run's own config.yaml stands in for the defaults."""
    refuse_code_from_files(read_config(config) if config else {}, flags)
    values = given_values(config, flags)
    rule_name = values.get("opt", Settings.opt).rpartition(":")[2]
    values.setdefault("out", str(Path("runs", f"{model_label(values.get('model', Settings.model))}-{rule_name}")))
    folder = RunFolder(Path(values["out"]))
    stored = folder.stored_settings() if values.get("resume") else None
    if stored:
        refuse_code_from_files(stored, flags)
        stored["model"] = find_model(stored["model"])
        saved = saved_steps(folder.checkpoints)
        if saved and stored["tokenizer"].startswith("/") and not Path(stored["tokenizer"]).exists():
            stored["tokenizer"] = str(saved[max(saved)])  # as when a fork's source has been pruned
        if values.get("exchange") == "auto":
            del values["exchange"]
        values = merge(stored, values)
    elif "fork_from" in values:
        values = _from_fork(values, reporter)

    settings = as_settings(with_prepared(values))
    warmup = settings.steps // 10 if settings.warmup is None else settings.warmup
    precision = settings.precision or ("bf16" if machine.bf16 else "fp32")
    settings = _with_engine(_with_rule(replace(settings, warmup=warmup, precision=precision), several_ranks, reporter))
    if stored:
        check_unchanged(mathematics(Settings(**stored)), mathematics(settings), folder.path)
    if warmup > settings.steps:
        raise BadInput(f"--warmup {warmup} is longer than the run's {settings.steps} steps")
    if machine.gpus and precision != "fp32" and not machine.bf16:
        raise BadInput(f"the {machine.name} has no bf16; use --precision fp32")
    if settings.tracker:
        _require_extra(settings.tracker, f"--tracker {settings.tracker}")
    return settings
