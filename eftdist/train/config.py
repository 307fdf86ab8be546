"""From defaults, the paper's recipe, a config file and flags, in that order, to checked settings."""

import importlib.util
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from eftdist.data.cache import is_prepared
from eftdist.data.sources import is_hub_id
from eftdist.data.store import Store
from eftdist.data.tokenizer import load_tokenizer, saved_tokenizer
from eftdist.errors import BadInput
from eftdist.exchange.sharded import choose_exchange, default_lead, momentum_warning
from eftdist.optim.rules import HYPER_NAMES
from eftdist.reporter import Reporter
from eftdist.train.checkpoints import find_weights, saved_steps
from eftdist.train.config_files import find_config, read_mapping
from eftdist.train.hardware import Machine
from eftdist.train.job import check_unchanged, mathematics
from eftdist.train.paper import default_lr
from eftdist.train.rules import load_rule, rule_settings
from eftdist.train.run_folder import RunFolder
from eftdist.train.settings import RULE_FILE, Settings, flag, parse
from eftdist.train.shapes import find_model, model_label

Values = dict[str, Any]
_NAMES = {"data": ("c4", "builtin"), "tokenizer": ("t5", "bytes")}


def read_config(name: str) -> Values:
    path = find_config(name, "recipes")
    return parse(read_mapping(path), str(path))


def merge(lower: Values, upper: Values) -> Values:
    replaced = {"steps", "tokens"} if upper.keys() & {"steps", "tokens"} else set()
    return {name: value for name, value in lower.items() if name not in replaced} | upper


def refuse_code_from_files(from_file: Values, flags: Values) -> None:
    """A config may come from anyone, so only the command line can name code to run."""
    if RULE_FILE.fullmatch(from_file.get("opt", "")) and "opt" not in flags:
        raise BadInput(f"a config file cannot run code. If you trust that file, pass --opt {from_file['opt']}")


def _absolute(values: Values) -> Values:
    """config.yaml must mean the same from any working directory."""
    values = dict(values)
    for name in values.keys() & {"data", "val_data", "tokenizer", "cache_dir", "fork_from", "out"}:
        text = values[name]
        if name in _NAMES and text.lower() in _NAMES[name]:
            values[name] = text.lower()
        elif name not in _NAMES or Path(text).exists() or not (is_hub_id(text) or text.replace("-", "").isalnum()):
            values[name] = str(Path(text).expanduser().absolute())
    if match := RULE_FILE.fullmatch(values.get("opt", "")):
        values["opt"] = f"{Path(match[1]).expanduser().absolute()}:{match[2]}"
    return values | ({"model": find_model(values["model"])} if "model" in values else {})


def _from_prepared(values: Values) -> Values:
    """A prepared folder has settled the tokenizer and the row format."""
    if not is_prepared(values.get("data", "")):
        return values
    store = Store.open(Path(values["data"]))
    for name in ("seq_len", "pack"):
        if values.get(name, getattr(store, name)) != getattr(store, name):
            raise BadInput(f"{store.folder} was prepared with {flag(name)} {getattr(store, name)}, not {values[name]}")
    asked = values.get("tokenizer", store.tokenizer)
    if asked != store.tokenizer and load_tokenizer(asked).identity() != saved_tokenizer(store.folder).identity():
        raise BadInput(f"{store.folder} was prepared with the tokenizer {store.tokenizer}, not {asked}")
    return values | {"seq_len": store.seq_len, "pack": store.pack, "tokenizer": store.tokenizer}


def _from_fork(values: Values, reporter: Reporter) -> Values:
    """The weights bring their shape and, unless another is named, their tokenizer."""
    weights = find_weights(Path(values["fork_from"]), reporter)
    inherited = {"model": find_model(str(weights))}
    if not is_prepared(values.get("data", "")):
        inherited["tokenizer"] = str(weights)
    return inherited | values | {"fork_from": str(weights)}


def _with_steps(values: Values) -> Settings:
    settings = Settings(**values)
    if settings.tokens:
        settings = replace(settings, steps=math.ceil(settings.tokens / (settings.batch_size * settings.seq_len)))
    return settings


def data_settings(config: str | None, flags: Values) -> Settings:
    """As much as `prepare` and `eval` need: no rule, and no machine."""
    return _with_steps(_from_prepared(_absolute(merge(read_config(config) if config else {}, flags))))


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
    from_file = read_config(config) if config else {}
    refuse_code_from_files(from_file, flags)
    values = _absolute(merge(from_file, flags))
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

    settings = _with_steps(_from_prepared(values))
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
