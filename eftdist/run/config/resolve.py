"""Makes a run's settings from the values that were given: fills in each default, and checks each combination."""

import math
from dataclasses import replace

from eftdist.config_files import shipped
from eftdist.data.mixture import lowest_terms
from eftdist.errors import BadInput
from eftdist.launcher.hardware import Machine
from eftdist.models.shapes import FAST, model_type, shape_of
from eftdist.optim.rules import HYPER_NAMES, REST, Rule
from eftdist.parallel.base import ExchangeKind
from eftdist.reporter import Reporter
from eftdist.rounds.arithmetic import outer_lr_with_momentum
from eftdist.rounds.schedule import FRAGMENTS, HIDDEN_TURNS, SYNC_EVERY
from eftdist.run.config.asked import Values, as_settings, auto_batch_size, sources, with_prepared
from eftdist.run.config.exchanges import EXCHANGES, choose_exchange
from eftdist.run.config.paper import default_lr
from eftdist.run.config.rule_files import load_rule
from eftdist.run.config.schedule import LrSchedule
from eftdist.run.config.settings import AUTO, ROUNDS, Recipe, Settings, flag, names_where


def rule_settings(settings: Recipe, rule: Rule) -> Values:
    """Gives the keyword arguments for an optimizer with this update rule."""
    return {name: getattr(settings, name) for name in rule.reads if getattr(settings, name) is not None}


def _with_rest(settings: Settings) -> Settings:
    """Sets `rest_opt` only if the hidden matrices and the other parameters form separate parameter groups."""
    matrix = load_rule(settings.opt).matrix
    if not (matrix or settings.rest_opt or settings.rest_lr):
        return settings
    rest = settings.rest_opt or (REST if matrix else settings.opt)
    if load_rule(rest).matrix:
        raise BadInput(f"--rest-opt must work element by element, since norms are vectors, and {rest} does not")
    return replace(settings, rest_opt=rest)


def _with_slow_momentum(settings: Settings) -> Settings:
    """Muon does best with a long memory and much of the newest gradient, on one GPU and under every exchange. A run
    that resumes has stored its β, and so keeps it."""
    is_default = (settings.opt, settings.rest_opt) == ("muon", REST) and settings.beta is settings.lead is None
    return replace(settings, beta=0.96, lead=5.0) if is_default else settings


def _with_shapes(settings: Settings) -> Settings:
    """A model that is not a preset keeps its shape. `--init scaled` is for our own blocks, with a head of their own."""
    model = settings.model
    if settings.shapes == "modern" and isinstance(model, str):
        model = model.replace("llama-", "qwen3-")
    shape = shape_of(model)
    suits = model_type(shape) in FAST and not shape.get("tie_word_embeddings")
    return replace(settings, model=model, init=settings.init if suits else None)


def _with_scaled_rates(settings: Settings) -> Settings:
    """docs/training.md gives the rule. The embedding's own rate does not depend on the width."""
    if (settings.init, settings.opt) != ("scaled", "muon"):
        return settings
    rule = shipped("rates.yaml")["scaled"]
    lr = float(f"{rule['hidden'] / math.sqrt(shape_of(settings.model)['hidden_size']):.2g}")
    factors = {"embeddings": round(rule["embeddings"] / lr, 1), "head": rule["rest"], "norms": rule["rest"]}
    return replace(settings, lr=settings.lr or lr, lr_factors=factors | (settings.lr_factors or {}))


def _exchange(settings: Settings, rules: list[Rule], ranks: int, reporter: Reporter) -> type[ExchangeKind]:
    try:
        hypers = [rule.hyper(**rule_settings(settings, rule)) for rule in rules]
        exchange = choose_exchange(settings.exchange, rules[0], hypers[0], ranks)
    except ValueError as error:
        raise BadInput(str(error)) from error
    for rule, h in zip(rules, hypers, strict=True):
        if refusal := exchange.refusal(rule, h):
            raise BadInput(refusal)
        if warning := exchange.warning(rule):
            reporter.warn(warning)
    if settings.exchange == "auto" and ranks > 1:
        why = "it is exact; the others send far less" if exchange.exact else "the update is signs already"
        reporter.note(f"--exchange auto chose {exchange.name}: {why}.")
    return exchange


def _hyper_values(settings: Settings, rules: list[Rule], exchange: type[ExchangeKind]) -> Values:
    """Leaves a setting unset if no optimizer reads it, or if two optimizers have different defaults for it."""
    hypers = [rule.hyper(**rule_settings(settings, rule)) for rule in rules]
    if settings.lead is None:
        hypers = [replace(h, lead=exchange.default_lead(rule)) for rule, h in zip(rules, hypers, strict=True)]
    values = {}
    for name in HYPER_NAMES:
        read = {getattr(h, name) for rule, h in zip(rules, hypers, strict=True) if name in rule.reads}
        values[name] = read.pop() if len(read) == 1 else None
    if not any(rule.row_state for rule in rules):
        values["counts_padding"] = None
    return values


def _with_rules(settings: Settings, ranks: int, reporter: Reporter) -> Settings:
    rules = [load_rule(opt) for opt in dict.fromkeys((settings.opt, settings.rest_opt)) if opt]
    unread = [name for name in HYPER_NAMES if not any(name in rule.reads for rule in rules)]
    if unused := [flag(name) for name in unread if getattr(settings, name)]:
        reporter.warn(f"{rules[0].name} has no use for {', '.join(unused)}")
    exchange, lr = _exchange(settings, rules, ranks, reporter), settings.lr
    if not lr:
        lr, origin = default_lr(settings.model, rules[0], rules[0].hyper(**rule_settings(settings, rules[0])))
        if origin:
            reporter.note(f"The learning rate {lr:g} is {origin}.")
    return replace(settings, exchange=exchange.name, lr=lr, **_hyper_values(settings, rules, exchange))


def _with_rounds(settings: Settings, ranks: int) -> Settings:
    if EXCHANGES[settings.exchange].synchronous:
        if settings.secret_file:
            raise BadInput("--secret-file needs --exchange local: the others use torch's store, which takes any caller")
        for name in ("invite", *names_where(ROUNDS), "min_nodes"):
            if getattr(settings, name) is not None:
                raise BadInput(f"{flag(name)} needs --exchange local")
        return settings
    nodes = settings.nodes if (settings.nodes or 1) > 1 else ranks  # on one machine, each rank stands for a node
    with_momentum = outer_lr_with_momentum(max(2, settings.nodes or 1) if settings.min_nodes else nodes or 1)
    is_between_machines = bool(settings.invite) or (settings.nodes or 1) > 1
    link = None if settings.sync_every else settings.link or (AUTO if is_between_machines else None)
    return replace(
        settings,
        sync_every=settings.sync_every or (None if link else SYNC_EVERY),  # the engine fits it to the link
        outer_lr=settings.outer_lr or (with_momentum if settings.outer_beta else None),  # None follows the nodes
        outer_beta=settings.outer_beta or 0.0,
        fragments=settings.fragments or FRAGMENTS,
        hidden_turns=settings.hidden_turns or HIDDEN_TURNS,
        follow_link=settings.follow_link or link == AUTO or None,
    )


def choose_precision(asked: str, machine: Machine) -> str:
    if machine.gpus and asked not in ("fp32", AUTO) and not machine.bf16:
        raise BadInput(f"the {machine.name} has no bf16; use --precision fp32")
    return ("bf16" if machine.bf16 else "fp32") if asked == AUTO else asked


def resolve(values: Values, machine: Machine, ranks: int, reporter: Reporter) -> Settings:
    """`ranks` is the world size for which `--exchange auto` chooses."""
    values = with_prepared(values)
    if values.get("batch_size") == AUTO:
        values = values | {"batch_size": auto_batch_size(values, machine.gpus > 0, ranks)}
    settings = _with_scaled_rates(_with_shapes(as_settings(values)))
    warmup = settings.steps // 10 if settings.warmup is None else settings.warmup
    precision = choose_precision(settings.precision, machine)
    steps = settings.steps - settings.start_step
    if warmup + (settings.decay_steps or 0) > steps:
        asked = f"--warmup {warmup}" + (f" with --decay-steps {settings.decay_steps}" if settings.decay_steps else "")
        raise BadInput(f"{asked} is longer than the run's {steps} steps")
    if settings.schedule == "constant" and (settings.decay_steps or settings.min_lr is not None):
        raise BadInput("--schedule constant does not decay; for --min-lr or --decay-steps, choose wsd")
    if settings.document_attention and not settings.pack:
        raise BadInput("--document-attention needs --pack: without it, a row is one document already")
    weights = lowest_terms(settings.mix, len(sources(settings.data)))
    mix = [float(weight) for weight in weights] if len(weights) > 1 else None
    settings = replace(settings, mix=mix, document_attention=settings.document_attention or None)
    settings = _with_slow_momentum(_with_rest(replace(settings, warmup=warmup, precision=precision)))
    if settings.schedule == "wsd" and not settings.budget and "eval_at" not in values:  # a longer run branches there
        settings = replace(settings, eval_at=sorted({*settings.eval_at, LrSchedule(settings).last_step_at_peak} - {0}))
    settings = _with_rounds(_with_rules(settings, ranks, reporter), ranks)
    if (settings.min_lr or 0) > settings.lr:
        raise BadInput(f"--min-lr {settings.min_lr:g} is above the peak rate, {settings.lr:g}")
    return settings
