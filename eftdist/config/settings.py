"""Every setting of a run, once: its default, how its text is read, and its help. Flags and config keys come from here.

This module imports no torch, so that `--help` is quick.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from eftdist.errors import BadInput, unknown
from eftdist.units import parse_bit_rate, parse_count, parse_duration, parse_number, parse_switch

MAX_SEQ_LEN = 2**20
MAX_TIMEOUT_DAYS = 20  # poll() takes 2³¹ milliseconds at most
UNLISTED = ""  # the help of a setting that a run writes into config.yaml for itself
AUTO = "auto"
RULE_FILE = re.compile(r"(.+\.py):(\w+)")
RULE_SETTINGS = ("opt", "rest_opt")
ROUND_SETTINGS = ("sync_every", "outer_lr", "outer_beta")

Parser = Callable[[Any], Any]

# What a change to a setting means for a run that is resumed:
MATH = "math"  # it would be another run, so it is refused
FREE = "free"  # it is allowed, and config.yaml keeps the new value
CALL = "call"  # it belongs to one invocation, and config.yaml never holds it


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value or "\0" in value:
        raise ValueError("a name or a path")
    return value


def _model(value: Any) -> Any:
    return value if isinstance(value, dict) else _text(value)


def _opt(value: Any) -> str:
    return value if RULE_FILE.fullmatch(_text(value)) else value.strip().lower()


def _count(least: int, most: int = 2**40) -> Parser:
    def parse(value: Any) -> int:
        if not least <= parse_count(value) <= most:
            raise ValueError(f"at least {least}" if parse_count(value) < least else f"at most {most:,}")
        return parse_count(value)

    return parse


def _positive(parser: Parser) -> Parser:
    def parse(value: Any) -> float:
        if parser(value) <= 0:
            raise ValueError("above 0")
        return parser(value)

    return parse


def _or_auto(parser: Parser) -> Parser:
    def parse(value: Any) -> Any:
        try:
            return AUTO if str(value).strip().lower() == AUTO else parser(value)
        except ValueError as error:
            raise ValueError(f"{error}, or auto") from error

    return parse


def _timeout(value: Any) -> float:
    """Unlike a limit on a job, which Slurm counts in minutes, a timeout is in seconds everywhere."""
    bare = re.fullmatch(r"\s*[\d.]+\s*", str(value))
    seconds = _positive(parse_duration)(f"{value}s" if bare else value)
    if seconds > MAX_TIMEOUT_DAYS * 86_400:
        raise ValueError(f"at most {MAX_TIMEOUT_DAYS} days")
    return seconds


def _fraction(value: Any) -> float:
    if not 0 <= parse_number(value) < 1:
        raise ValueError("at least 0 and below 1")
    return parse_number(value)


def _not_negative(value: Any) -> float:
    if parse_number(value) < 0:
        raise ValueError("0 or more")
    return parse_number(value)


def _clip(value: Any) -> float | None:
    return _not_negative(value) or None


def _sources(value: Any) -> str | list[str]:
    names = [_text(item) for item in value] if isinstance(value, list) and value else [_text(value)]
    return names if len(names) > 1 else names[0]


def _weights(value: Any) -> list[float]:
    return [_positive(parse_number)(item) for item in _items(value)]


def _step_and_rate(value: Any) -> list[float]:
    if len(items := _items(value)) != 2:
        raise ValueError("a step and a rate")
    return [_count(0)(items[0]), _not_negative(items[1])]


def _items(value: Any) -> list[Any]:
    """Of a list, or of text with commas."""
    return [item for item in (value if isinstance(value, list | tuple) else str(value).split(",")) if str(item).strip()]


def _marks(value: Any) -> list[int]:
    return sorted(set(map(_count(1), _items(value))))


def _no_decay(value: Any) -> list[str] | None:
    return sorted(set(map(_choice("kind of parameter", "norms", "embeddings", "head"), _items(value)))) or None


def _choice(kind: str, *names: str) -> Parser:
    def parse(value: Any) -> str:
        name = str(value).strip().lower().replace("_", "-")
        if name not in names:
            raise unknown(kind, str(value), names)
        return name

    return parse


def _setting(group: str) -> Callable[..., Any]:
    def make(default: Any, parse: Parser, on_resume: str, metavar: str, help: str) -> Any:
        metadata = {"group": group, "parse": parse, "on_resume": on_resume, "metavar": metavar, "help": help}
        return field(default=default, metadata=metadata)

    return make


_main, _data, _run, _rule, _record, _restart, _spread, _rounds = map(
    _setting, ("Main", "Data", "Run", "Rule", "Record", "Restart", "Spread", "Under --exchange local")
)


# fmt: off
@dataclass(frozen=True)
class Settings:
    """A run's settings, resolved. A default of None is for `resolve` to decide; after it, None means not in use."""

    model: Any = _main("llama-60m", _model, MATH, "NAME|FILE", "The shape: llama-9m, -20m, -60m, -130m, -350m, -1b, -7b, a config.json or a hub id.")
    opt: str = _main("eftom", _opt, MATH, "NAME", "eft, eftom, peftom, signsgd, signum, fxts, sgd, sgdm, adamw, adabelief, lion, muon, or FILE.py:NAME.")
    out: str = _main(None, _text, CALL, "DIR", "The run's folder; runs/MODEL-OPT by default.")

    # The rows' fingerprint, not these names, tells a resumed run whether its data is the same.
    data: Any = _data("c4", _sources, FREE, "SOURCE", "c4, builtin, a file, folder or glob, a prepared folder, or a hub id. Repeat it to mix.")
    mix: list[float] | None = _data(None, _weights, MATH, "A,B", "The sources' weights, by rows; equal by default.")
    val_data: str | None = _data(None, _text, FREE, "PATH", "Validation files, in place of the source's own.")
    text_column: str = _data("text", _text, FREE, "NAME", "The column that holds the text.")
    tokenizer: str = _data("t5", _text, FREE, "NAME|PATH", "t5, bytes, a folder, a tokenizer.json or a hub id.")
    seq_len: int = _data(256, _count(2, MAX_SEQ_LEN), MATH, "N", "Tokens a row.")
    pack: bool = _data(False, parse_switch, MATH, "", "Fill rows from documents end to end, not one document a row.")
    txt_documents: str = _data("line", _choice("kind of document", "line", "paragraph", "file"), FREE, "NAME", "A document of a .txt is each line, paragraph or file.")
    reading: int = _data(2, _count(1, 2), FREE, "N", UNLISTED)  # 1: choose and read files as the first release did, for its runs
    cache_dir: str | None = _data(None, _text, FREE, "DIR", "The token cache; ~/.cache/eftdist by default.")

    steps: int = _run(30_000, _count(1), MATH, "N", "Steps to train.")
    tokens: int | None = _run(None, _count(1, 2**62), CALL, "N", "In place of --steps: steps × batch × seq-len, such as 7B.")
    batch_size: int = _run(16, _count(1, 2**20), MATH, "ROWS", "Rows a step, over all ranks.")
    micro_batch_size: int | None = _run(None, _count(1), FREE, "ROWS", "Rows a pass on one rank; by default, what fits.")
    seed: int = _run(0, _count(0), MATH, "N", "Seeds the weights and the order of rows.")
    precision: str = _run(None, _choice("precision", "fp32", "bf16", "bf16-pure"), MATH, "NAME", "fp32, bf16 or bf16-pure; bf16 by default on cards that have it.")
    document_attention: bool | None = _run(None, parse_switch, MATH, "", "With --pack, keep attention within each document.")
    activation_checkpointing: bool = _run(False, parse_switch, FREE, "", "Recompute each block in backward, to save memory.")
    compile: bool = _run(None, parse_switch, FREE, "", "Compile the model and the update; by default, if the run repays it.")

    lr: float = _rule(None, _positive(parse_number), MATH, "X", "The peak learning rate; the paper's by default.")
    rest_opt: str | None = _rule(None, _opt, MATH, "NAME", "The rule for embeddings, the head and norms; eftom beside muon, else --opt.")
    rest_lr: float | None = _rule(None, _positive(parse_number), MATH, "X", "Their peak learning rate; --lr by default.")
    no_decay: list[str] | None = _rule(None, _no_decay, MATH, "LIST", "Leave these out of weight decay: norms, embeddings, head.")
    p1: float | None = _rule(None, parse_number, MATH, "X", "F's second power is 2 − p1; 0.98 by default.")
    p2: float | None = _rule(None, parse_number, MATH, "X", "F's first power; 0.2 by default. --p1 2 --p2 0 is the sign limit.")
    c1: float | None = _rule(None, parse_number, MATH, "X", "The weight of F's first term; 1 by default.")
    c2: float | None = _rule(None, parse_number, MATH, "X", "The weight of F's second term; 1 by default.")
    beta: float | None = _rule(None, parse_number, MATH, "X", "Momentum; 0.9 by default.")
    beta2: float | None = _rule(None, parse_number, MATH, "X", "The second β of adamw, adabelief and lion.")
    eps: float | None = _rule(None, parse_number, MATH, "X", "The ε of adamw and adabelief.")
    lead: float | None = _rule(None, parse_number, MATH, "X", "How far momentum looks ahead; 1 for muon, else 2 under onebit, else 0.")
    weight_decay: float | None = _rule(None, parse_number, MATH, "X", "5e-4 by default.")
    coupled_decay: bool | None = _rule(None, parse_switch, MATH, "", "Add the decay to the gradient, not to the update.")
    clip: float | None = _rule(None, _clip, MATH, "NORM", "Clip the global gradient's norm; off by default.")
    schedule: str = _rule("cosine", _choice("schedule", "cosine", "linear", "wsd", "constant"), MATH, "NAME", "cosine, linear, wsd or constant.")
    min_lr: float | None = _rule(None, _not_negative, MATH, "X", "The rate at the last step; a tenth of --lr by default.")
    decay_steps: int | None = _rule(None, _count(1), MATH, "STEPS", "Hold the peak, and decay over this many last steps.")
    schedule_start: Any = _rule(None, _step_and_rate, MATH, "STEP,X", UNLISTED)  # where a branch's own schedule begins
    warmup: int = _rule(None, _count(0), MATH, "STEPS", "A tenth of the steps by default.")

    eval_at: Any = _record((5_000, 10_000, 20_000, 30_000), _marks, FREE, "STEPS", "Validate, and keep a checkpoint, at these steps.")
    eval_every: int = _record(0, _count(0), FREE, "N", "Also validate every N steps.")
    eval_rows: int = _record(1024, _count(1), MATH, "N", "Rows to validate on.")
    log_every: int = _record(10, _count(1), FREE, "N", "Steps between lines of metrics.jsonl.")
    save_every: int = _record(0, _count(0), FREE, "N", "Also save every N steps.")
    save_interval: str = _record("15m", lambda value: _positive(parse_duration)(value) and str(value), FREE, "TIME", "The longest time between saves.")
    keep: int = _record(3, _count(1), FREE, "N", "Checkpoints to keep, beside those of --eval-at.")
    tracker: str | None = _record(None, _choice("tracker", "tensorboard", "wandb"), FREE, "NAME", "Also log to tensorboard or wandb.")
    diagnostics: bool = _record(False, parse_switch, FREE, "", "Log each layer's norm, angular update, update and residual.")

    resume: bool = _restart(False, parse_switch, CALL, "", "Go on with the run in --out; start it if there is none.")
    fork_from: str | None = _restart(None, _text, FREE, "PATH|ID", "Start from the weights of a run, a checkpoint, a transformers folder or a hub id; --lr is then a tenth by default.")
    branch_from: str | None = _restart(None, _text, FREE, "PATH", "Go on from a checkpoint with its state and place in the data, under other settings.")
    reset_lost_shards: bool = _restart(False, parse_switch, CALL, "", "Resume even though some ranks' files are gone, with their momentum reset.")
    stop_at: int | None = _restart(None, _count(1), CALL, "STEP", "Save and leave here; the schedule still runs to --steps.")
    time_limit: float | None = _restart(None, _positive(parse_duration), CALL, "TIME", "Save and leave after this long, such as 4h.")
    max_restarts: int = _restart(0, _count(0), CALL, "N", "Go on by itself after this many failures.")
    rank_timeout: float = _restart(60, _timeout, CALL, "SECONDS", "The silence after which a rank or node counts as lost; 5m works too.")

    nproc: int | None = _spread(None, _count(1, 256), CALL, "N", "Ranks on this node; by default one a GPU, or one.")
    nodes: int | None = _spread(None, _count(1, 2**16), CALL, "N", "Nodes in the run; Slurm's, or 1.")
    node_rank: int | None = _spread(None, _count(0), CALL, "R", "This node's number, from 0.")
    master_addr: str | None = _spread(None, _text, CALL, "HOST", "The address of node 0, or of `eftdist coordinate`.")
    master_port: int | None = _spread(None, _count(1, 65535), CALL, "PORT", "A free port on node 0; 29500 by default.")
    join_timeout: float = _spread(900, _timeout, CALL, "SECONDS", "How long to wait for the other nodes; 1h works too.")
    exchange: str = _spread("auto", _choice("exchange", "auto", "dense", "onebit", "vote", "local"), MATH, "NAME", "auto, dense, onebit, vote, or local for slow links.")
    share: Any = _spread(None, _or_auto(_positive(parse_number)), CALL, "X|auto", "This node's part of each batch, against the others'; its ranks by default.")
    engine: str = _spread("accelerate", _choice("engine", "accelerate", "deepspeed"), MATH, "NAME", "accelerate or deepspeed.")
    zero_stage: int | None = _spread(None, _count(1, 3), MATH, "1|2|3", "DeepSpeed's ZeRO stage; 1 by default.")

    sync_every: int | None = _rounds(None, _count(4), MATH, "STEPS", "Each weight is sent once in this many steps; 44 by default.")
    link: Any = _rounds(None, _or_auto(parse_bit_rate), CALL, "RATE|auto", "Choose --sync-every for this link, such as 50mbit; auto measures it.")
    outer_lr: float | None = _rounds(None, _positive(parse_number), MATH, "X", "The outer step's rate; by default it follows the nodes.")
    outer_beta: float | None = _rounds(None, _fraction, MATH, "X", "The outer step's momentum; by default it follows the nodes.")
    min_nodes: int | None = _rounds(None, _count(1, 2**16), CALL, "K", "Go on while this many nodes are alive, and let others join.")
    secret_file: str | None = _rounds(None, _text, CALL, "FILE", "With --min-nodes: only nodes that hold the same secret belong.")
# fmt: on


FIELDS = {setting.name: setting for setting in fields(Settings)}


def names_where(*on_resume: str) -> list[str]:
    return [name for name, setting in FIELDS.items() if setting.metadata["on_resume"] in on_resume]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def setting_name(key: object, source: str = "") -> str:
    """The setting that a key means, with dashes or underscores, in any case."""
    name = str(key).strip().lower().lstrip("-").replace("-", "_")
    if name not in FIELDS:
        raise BadInput(f"{source and source + ': '}{unknown('setting', str(key), FIELDS)}")
    return name


def parse(texts: dict[Any, Any], source: str = "") -> dict[str, Any]:
    """Typed values from flags, or from the config file `source`. A null is the same as leaving the key out."""
    values: dict[str, Any] = {}
    prefix = source and source + ": "
    for key, value in texts.items():
        name = setting_name(key, source)
        if name in values:
            raise BadInput(f"{prefix}{name} is given twice")
        if value is None:
            continue
        try:
            values[name] = FIELDS[name].metadata["parse"](value)
        except ValueError as error:
            raise BadInput(
                f"{prefix}{name if source else flag(name)} must be {error}, not {str(value)[:80]!r}"
            ) from error
        except BadInput as error:
            raise BadInput(f"{prefix}{error}") from error
    if "fork_from" in values and "branch_from" in values and not source:
        raise BadInput("give --fork-from or --branch-from, not both")
    if "steps" in values and "tokens" in values:
        raise BadInput(f"{prefix}give --steps or --tokens, not both")
    return values
