"""The README.md of a trained model, for the Hugging Face hub. It names no local path, file or secret."""

import re
from pathlib import Path
from typing import Any

import yaml

import eftdist
from eftdist.data.hub import C4, NAME
from eftdist.data.tokenizer import T5
from eftdist.models.shapes import find_model, model_label
from eftdist.storage import write_text

CARD = "README.md"
# Only these are shown, since any other setting may hold a path.
_SHOWN = (
    *("steps", "batch_size", "seq_len", "pack", "document_attention", "mix", "precision", "seed"),
    *("init", "lr_factors", "polar_express"),
    *("lr", "rest_lr", "schedule", "warmup", "decay_steps", "min_lr", "weight_decay", "no_decay", "clip"),
    *("p1", "p2", "c1", "c2", "beta", "beta2", "eps", "lead", "exchange", "sync_every", "outer_lr", "outer_beta"),
)

_IN_HUB_CACHE = re.compile(r".*/models--([\w.-]+?)--([\w.-]+)/snapshots/\w+")
_MOST_LOSSES = 12


def public_name(name: str) -> str | None:
    """Gives the hub id that a model, tokenizer or data set came from, or None for a local one."""
    if cached := _IN_HUB_CACHE.fullmatch(name):
        return f"{cached[1]}/{cached[2]}"
    # A run stores every local path as an absolute one.
    return re.split("[:@]", name)[0] if NAME.fullmatch(name) else {"c4": C4, "t5": T5}.get(name)


def _described(name: str, local: str) -> str:
    built_in = {"builtin": "Python's language reference", "bytes": "the bytes of UTF-8"}
    return f"`{public}`" if (public := public_name(name)) else built_in.get(name, local)


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_shown(each)}" for name, each in value.items())
    if isinstance(value, list):
        return ", ".join(map(_shown, value))
    return f"{value:g}" if isinstance(value, float) else str(value).lower()


def _losses(metrics: list[dict[str, Any]], step: int) -> list[list[str]]:
    validated = [record for record in metrics if record["step"] <= step and record.get("val_loss") is not None]
    stride = -(-len(validated) // _MOST_LOSSES) or 1
    return [
        [f"{record['step']:,}", "–" if record["loss"] is None else f"{record['loss']:.3f}", f"{record['val_loss']:.3f}"]
        for record in validated
        if record in validated[::stride] or record is validated[-1]
    ]


def _plain(text: object) -> str:
    """A member's name is anybody's text, and must not become a link or markup."""
    return "".join(c if c.isalnum() or c == " " else f"&#{ord(c)};" for c in str(text))


def _story(story: dict[str, Any]) -> list[str]:
    stages = [
        [str(int(x["stage"])), f"{x['first_step'] + 1:,} to {x['last_step']:,}", _sources(x["data"])]
        for x in story["stages"]
    ]
    parts = ["## Stages", _table(["stage", "steps", "data"], stages)] if len(stages) > 1 else []
    credits = sorted(story["members"].items(), key=lambda member: -member[1])
    unnamed = story["tokens"] - sum(story["members"].values())
    if any(story["members"].values()) and unnamed > len(credits):  # more than rounding leaves
        credits.append(("others", unnamed))
    rows = [[_plain(name), f"{tokens:,}", f"{tokens / story['tokens']:.0%}"] for name, tokens in credits if tokens]
    return parts + (["## Trained by", _table(["member", "tokens", "share"], rows)] if rows else [])


def _sources(names: list[str]) -> str:
    return ", ".join(_described(str(name), "local data") for name in names)


def write_card(
    folder: Path,
    settings: dict[str, Any],
    step: int,
    tokens: int,
    metrics: list[dict[str, Any]],
    story: dict[str, Any] | None = None,
) -> None:
    """`settings` are the run's as it ends, and `step` and `tokens` are how far it had come with these weights.
    `story` is what a coordinator says of the whole project."""
    if story:
        first, data = story["stages"][0], [str(name) for stage in story["stages"] for name in stage["data"]]
        settings = settings | {"tokenizer": str(first["tokenizer_name"] or settings.get("tokenizer", "/"))}
        settings |= {"data": list(dict.fromkeys(data)), "fork_from": first["base_name"] or settings.get("fork_from")}
    sources = settings["data"] if isinstance(settings["data"], list) else [settings["data"]]
    base, label = settings.get("fork_from"), model_label(find_model(settings["model"]))
    about = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["eftdist"]}
    about |= {"base_model": public_name(base or "") or [], "datasets": [*filter(None, map(public_name, sources))]}
    origin = f"trained further from {_described(base, 'a local model')}" if base else "trained from scratch"
    optimizers = [settings[name].rpartition(":")[2] for name in ("opt", "rest_opt") if settings.get(name)]
    facts = [
        ["data", _sources(sources)],
        ["tokenizer", _described(settings["tokenizer"], "a local one")],
        ["tokens", f"{tokens:,}"],
        ["step", f"{step:,} of {settings['steps']:,}"],
        ["optimizer", " with ".join(optimizers)],
    ]
    used = [name for name in _SHOWN if settings.get(name) is not None and settings[name] is not False]
    parts = [
        f"---\n{yaml.safe_dump({name: value for name, value in about.items() if value}, sort_keys=False)}---",
        f"# {label}",
        f"A causal language model, {origin} with eftdist {eftdist.__version__}.",
        _table(["training", ""], facts),
    ]
    parts += _story(story) if story else []
    if losses := _losses(metrics, step):
        parts += ["## Losses", _table(["step", "training, on that step's batch", "validation"], losses)]
    parts += ["## Settings", _table(["setting", "value"], [[f"`{name}`", _shown(settings[name])] for name in used])]
    write_text(folder / CARD, "\n\n".join(parts) + "\n")
