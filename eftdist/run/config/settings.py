"""Every setting of a run, once: its default, how its text is read, and its help. Flags and config keys come from here.

This module imports no torch, so that `--help` is quick.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from enum import Flag, auto
from typing import Any

from eftdist.errors import BadInput, unknown
from eftdist.units import parse_bytes, parse_count, parse_duration, parse_hours, parse_link, parse_number, parse_switch

MAX_SEQ_LEN = 2**20
_SMALLEST_CACHE = "500MB"
MAX_TIMEOUT_DAYS = 20  # poll() takes 2³¹ milliseconds at most
UNLISTED = ""  # the help of a setting that a run writes into config.yaml for itself
AUTO = "auto"
RULE_FILE = re.compile(r"(.+\.py):(\w+)")
_STATE_OF_FORMAT_4 = ("deadline", "ending", "reading")  # in its stored settings, and no longer settings

Parser = Callable[[Any], Any]


class Scope(Flag):
    """What a setting bears on. Code that needs a group of settings asks `names_where`, and keeps no list of its own."""

    # Each setting has one of these three, which says what a new value means for a run that resumes.
    MATH = auto()  # the result would differ, so the new value is refused
    FREE = auto()  # the new value is allowed, and config.yaml keeps it
    CALL = auto()  # the value belongs to one command, and config.yaml never holds it

    KEPT = auto()  # a branch keeps it, since the optimizer's state or the count of rows depends on it
    FIXED = auto()  # a project keeps it too, since it only matters at the start or decides how weights are stored
    LENGTH = auto()  # says how long a run is, in steps
    SCHEDULE = auto()  # a branch that changes it gets a schedule of its own
    RULE = auto()  # names an optimizer, perhaps as a file of code
    ROUNDS = auto()  # shapes the rounds of --exchange local
    ROWS = auto()  # is needed to make the rows, so `prepare` and `eval` take it too
    LOSS = auto()  # changes what the loss measures, even on the same sources
    SOURCE = auto()  # may name local files, so no other machine takes it as it is
    CADENCE = auto()  # decides when the ranks talk, so all ranks of one world must agree
    MEETING = auto()  # says how the nodes of one run find each other
    JOIN = auto()  # each member chooses it for its own machine, so `join` takes it
    COMMON = auto()  # `pretrain --help` shows it


MATH, FREE, CALL, KEPT, FIXED, LENGTH, SCHEDULE, RULE, ROUNDS, ROWS, LOSS, SOURCE, CADENCE, MEETING, JOIN, COMMON = (
    Scope
)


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


def _budget(value: Any) -> float:
    if not 1 <= (seconds := round(parse_duration(value))) <= 366 * 86_400:
        raise ValueError("from a second to a year")
    return seconds


def _hours(value: Any) -> str:
    return "-".join(f"{minute // 60:02}:{minute % 60:02}" for minute in parse_hours(value))


def _fraction(value: Any) -> float:
    if not 0 <= parse_number(value) < 1:
        raise ValueError("at least 0 and below 1")
    return parse_number(value)


def _not_negative(value: Any) -> float:
    if parse_number(value) < 0:
        raise ValueError("0 or more")
    return parse_number(value)


def _share(value: Any) -> float:
    if not 1e-9 <= parse_number(value) <= 1e9:
        raise ValueError("above 0 and at most 1e9")
    return parse_number(value)


def _clip(value: Any) -> float | None:
    return _not_negative(value) or None


def _sources(value: Any) -> str | list[str]:
    names = [_text(item) for item in value] if isinstance(value, list) and value else [_text(value)]
    return names if len(names) > 1 else names[0]


def _cache_size(value: Any) -> str:
    if parse_bytes(value) < parse_bytes(_SMALLEST_CACHE):
        raise ValueError(f"at least {_SMALLEST_CACHE}")
    return str(value).strip()


def _commits(value: Any) -> dict[str, str]:
    if not isinstance(value, dict) or not all(re.fullmatch(r"[0-9a-f]{40}", str(each)) for each in value.values()):
        raise ValueError("the commit of each data set, by its name")
    return {str(name): str(commit) for name, commit in value.items()}


def _weights(value: Any) -> list[float]:
    return [_positive(parse_number)(item) for item in _items(value)]


def _step_and_rate(value: Any) -> list[float]:
    if len(items := _items(value)) != 2:
        raise ValueError("a step and a rate")
    return [_count(0)(items[0]), _not_negative(items[1])]


def _items(value: Any) -> list[Any]:
    """Gives the items of a list, or of text that separates them with commas."""
    return [item for item in (value if isinstance(value, list | tuple) else str(value).split(",")) if str(item).strip()]


def _marks(value: Any) -> list[int]:
    return sorted(set(map(_count(1), _items(value))))


def _role(value: Any) -> str:
    return _choice("kind of parameter", "norms", "embeddings", "head")(value)


def _no_decay(value: Any) -> list[str] | None:
    return sorted(set(map(_role, _items(value)))) or None


def _factors(value: Any) -> dict[str, float]:
    pairs = value.items() if isinstance(value, dict) else (str(item).partition("=")[::2] for item in _items(value))
    return dict(sorted((_role(role), _positive(parse_number)(factor)) for role, factor in pairs))


def _or_percent(parser: Parser) -> Parser:
    def parse(value: Any) -> Any:
        text = str(value).strip()
        if text.endswith("%") and not 0 <= parse_number(text[:-1]) <= 100:
            raise ValueError("from 0% to 100%")
        return f"{parse_number(text[:-1]):g}%" if text.endswith("%") else parser(value)

    return parse


def _choice(kind: str, *names: str) -> Parser:
    def parse(value: Any) -> str:
        name = str(value).strip().lower().replace("_", "-")
        if name not in names:
            raise unknown(kind, str(value), names)
        return name

    return parse


def _setting(group: str) -> Callable[..., Any]:
    def make(default: Any, parse: Parser, scope: Scope, metavar: str, help: str) -> Any:
        metadata = {"group": group, "parse": parse, "scope": scope, "metavar": metavar, "help": help}
        return field(default=default, metadata=metadata)

    return make


_main, _data, _run, _optimizer, _record, _restart, _spread, _rounds = map(
    _setting,
    (
        "Main",
        "Data",
        "Training",
        "Optimizer",
        "Logging and checkpoints",
        "Stopping and restarting",
        "Several GPUs and nodes",
        "Under --exchange local",
    ),
)


# fmt: off
@dataclass(frozen=True)
class Recipe:
    """What all of a run's nodes share: all that decides its result, and when it validates, logs and saves."""

    model: Any = _main("llama-60m", _model, MATH | KEPT | COMMON, "NAME|FILE", "The model to train: llama-9m, -20m, -60m, -130m, -350m, -1b, -3b, -7b, the same as qwen3-, a config.json or a hub id.")
    opt: str = _main("eftom", _opt, MATH | KEPT | RULE | JOIN | COMMON, "NAME", "The optimizer: eft, eftom, peftom, signsgd, signum, fxts, sgd, sgdm, adamw, rowadam, adabelief, lion, muon, or FILE.py:NAME.")
    data: Any = _main("c4", _sources, FREE | ROWS | SOURCE | JOIN | COMMON, "SOURCE", "The training data: c4, builtin, a file, folder or glob, a prepared folder, or a hub id. Repeat it to mix.")
    steps: int = _main(30_000, _count(1), MATH | LENGTH | SCHEDULE | COMMON, "N", "The number of optimizer steps.")
    epochs: float | None = _main(None, _positive(parse_number), MATH | COMMON, "X", "Train for this many passes over the data, or end sooner by --steps, --tokens or --budget. A length that you do not give makes four passes at most.")
    budget: float | None = _main(None, _budget, MATH | COMMON, "TIME", "End after this long, such as 48h: the steps and the decay follow the measured speed, up to --steps. With no --model, it picks the size too.")
    batch_size: int = _main(16, _or_auto(_count(1, 2**20)), MATH | COMMON, "ROWS|auto", "The global batch: rows in one step, over all GPUs and nodes. auto follows their number.")
    seq_len: int = _main(256, _count(2, MAX_SEQ_LEN), MATH | ROWS | LOSS | COMMON, "N", "The sequence length: tokens in each row of a batch.")
    lr: float = _main(None, _positive(parse_number), MATH | SCHEDULE | COMMON, "X", "The peak learning rate; by default it follows the model and the optimizer.")
    fork_from: str | None = _main(None, _text, FREE | FIXED | SOURCE | COMMON, "PATH|ID", "Fine-tune the weights of a run, a checkpoint, a transformers folder or a hub id, with defaults that suit a trained model.")

    # `data` and most of these are FREE, since a resumed run compares the rows' fingerprint and not their names.
    mix: list[float] | None = _data(None, _weights, MATH | ROWS | LOSS, "A,B", "How often rows come from each --data, such as 3,1; equally by default.")
    val_data: Any = _data(None, _sources, FREE | ROWS | SOURCE | JOIN | COMMON, "SOURCE", "What to validate on, in place of the sources' own validation data. Repeat it for a loss on each; a --data that is named here gives its own.")
    text_column: str = _data("text", _text, FREE | ROWS | LOSS, "NAME", "The column that holds the text. Chat data is found without it.")
    tokenizer: str = _data("t5", _text, FREE | FIXED | ROWS | SOURCE | COMMON, "NAME|PATH", "t5, bytes, a folder, a tokenizer.json or a hub id. With any data but C4, the default is openai-community/gpt2.")
    chat_template: str | None = _data(None, _text, FREE | ROWS | SOURCE | COMMON, "NAME|FILE", "The template for chat data, if not the tokenizer's own: chatml, chatml-tools, llama3, gemma or a Jinja file.")
    pack: bool = _data(False, parse_switch, MATH | KEPT | ROWS, "", "Fill each row with documents end to end, in place of one cut or padded document a row. It is the default with any data but C4.")
    txt_documents: str = _data(AUTO, _choice("kind of document", AUTO, "line", "paragraph", "file"), FREE | ROWS | LOSS, "NAME", "What counts as a document in a .txt file: each line, each paragraph, or by default the whole file.")
    commits: dict[str, str] | None = _data(None, _commits, FREE | ROWS, "", UNLISTED)  # of each data set on the hub, as the run first read it
    may_cut_chats: bool = _data(True, parse_switch, CALL | ROWS, "", UNLISTED)  # false where nobody has chosen --seq-len

    tokens: int | None = _main(None, _count(1, 2**62), CALL | LENGTH | COMMON, "N", "Train on this many tokens, such as 7B, in place of --steps. Padding counts.")
    shapes: str | None = _run(None, _choice("kind of shapes", "paper", "modern"), MATH | FIXED, "NAME", "paper, or modern for the presets with QK-norm and with widths that are multiples of 256.")
    init: str | None = _run(None, _choice("initialization", "paper", "scaled"), MATH | FIXED, "NAME", "paper draws every matrix at 0.02. Under scaled, the first weights and Muon's default rates follow the width.")
    seed: int = _run(0, _count(0), MATH, "N", "Seeds the weights and the order of rows.")
    document_attention: bool | None = _run(None, parse_switch, MATH | LOSS, "", "With --pack, keep attention within each document.")

    rest_opt: str | None = _optimizer(None, _opt, MATH | KEPT | RULE | JOIN, "NAME", "The optimizer for embeddings, the output head and norms; eftom beside muon, otherwise --opt.")
    rest_lr: float | None = _optimizer(None, _positive(parse_number), MATH, "X", "The peak learning rate of --rest-opt; --lr by default.")
    lr_factors: dict[str, float] | None = _optimizer(None, _factors, MATH | KEPT, "KIND=X,...", "Rates as multiples of --lr, such as embeddings=10,head=0.5,norms=0.5. --rest-lr wins over them.")
    no_decay: list[str] | None = _optimizer(None, _no_decay, MATH | KEPT, "LIST", "Leave these out of weight decay: norms, embeddings, head.")
    p1: float | None = _optimizer(None, parse_number, MATH, "X", "The finite-time optimizers step along F(x) = sign(x)·(c1·|x|^p2 + c2·|x|^(2 − p1)). p1 is 0.98 by default.")
    p2: float | None = _optimizer(None, parse_number, MATH, "X", "The power of F's first term; 0.2 by default. With --p1 2 --p2 0, F is the sign.")
    c1: float | None = _optimizer(None, parse_number, MATH, "X", "The weight of F's first term; 1 by default.")
    c2: float | None = _optimizer(None, parse_number, MATH, "X", "The weight of F's second term; 1 by default.")
    beta: float | None = _optimizer(None, parse_number, MATH, "X", "The momentum coefficient; by default 0.9, or 0.96 for muon beside eftom.")
    beta2: float | None = _optimizer(None, parse_number, MATH, "X", "The second β of adamw, adabelief and lion.")
    eps: float | None = _optimizer(None, parse_number, MATH, "X", "The ε of adamw and adabelief.")
    lead: float | None = _optimizer(None, parse_number, MATH, "X", "The Nesterov look-ahead of the momentum; by default 5 for muon at its default β of 0.96 and otherwise 1; for the others, 2 under onebit and local, otherwise 0.")
    weight_decay: float | None = _optimizer(None, parse_number, MATH, "X", "The weight decay, which is decoupled as in AdamW; 5e-4 by default.")
    coupled_decay: bool | None = _optimizer(None, parse_switch, MATH, "", "Add the weight decay to the gradient, as L2 regularization does.")
    polar_express: bool | None = _optimizer(None, parse_switch, MATH, "", "Give muon the coefficients of Polar Express.")
    counts_padding: bool | None = _optimizer(None, parse_switch, MATH, "", UNLISTED)  # as rowadam did in runs of format 4
    clip: float | None = _optimizer(None, _clip, MATH, "NORM", "Clip the global gradient's norm; off by default.")
    schedule: str = _optimizer("cosine", _choice("schedule", "cosine", "linear", "wsd", "constant"), MATH | SCHEDULE, "NAME", "The learning rate schedule: cosine, linear, wsd (warm up, hold, decay) or constant.")
    min_lr: float | None = _optimizer(None, _not_negative, MATH | SCHEDULE, "X", "The learning rate at the last step; a tenth of --lr by default.")
    decay_steps: int | None = _optimizer(None, _or_percent(_count(1)), MATH | SCHEDULE, "STEPS|N%", "Hold the peak learning rate, and decay only over this many last steps, or this share of those after the warm-up.")
    schedule_start: Any = _optimizer(None, _step_and_rate, MATH, "STEP,X", UNLISTED)  # where a branch's own schedule begins
    warmup: int = _optimizer(None, _or_percent(_count(0)), MATH | SCHEDULE, "STEPS|N%", "Steps of linear warm-up; a tenth of the steps by default.")

    eval_at: Any = _record((5_000, 10_000, 20_000, 30_000), _marks, FREE | CADENCE, "STEPS", "Validate, and keep a checkpoint, at these steps.")
    eval_every: int = _record(None, _count(0), FREE | CADENCE, "N", "Also validate every N steps, or never with 0; by default about ten times in a run, and every 3,000 steps at least.")
    eval_rows: int = _record(1024, _count(1), MATH | LOSS, "N", "Rows to validate on.")
    log_every: int = _record(10, _count(1), FREE | CADENCE | JOIN, "N", "Steps between lines of metrics.jsonl.")
    save_every: int = _record(0, _count(0), FREE | CADENCE | JOIN, "N", "Also save a checkpoint every N steps.")
    save_interval: str = _record("15m", lambda value: _positive(parse_duration)(value) and str(value), FREE | JOIN, "TIME", "The longest time between checkpoints.")
    keep: int = _record(3, _count(1), FREE | JOIN, "N", "How many recent checkpoints to keep, beside those of --eval-at.")

    branch_from: str | None = _restart(None, _text, FREE | FIXED | SOURCE | COMMON, "PATH", "Start a new run from a checkpoint's weights, optimizer state and place in the data, with other settings.")

    exchange: str = _spread("auto", _choice("exchange", "auto", "dense", "onebit", "vote", "local"), MATH | FIXED, "NAME", "How ranks share their work: auto, dense (full gradients), onebit, vote, or local for slow links.")
    engine: str = _spread("accelerate", _choice("engine", "accelerate", "deepspeed"), MATH | KEPT, "NAME", "accelerate or deepspeed.")
    zero_stage: int | None = _spread(None, _count(1, 3), MATH | KEPT, "1|2|3", "DeepSpeed's ZeRO stage; 1 by default.")

    sync_every: int | None = _rounds(None, _count(1), MATH | ROUNDS, "STEPS", "The length of a round: a node sends one bit for each weight in this many steps. By default it follows the link between machines, and is 44 on one.")
    fragments: int = _rounds(None, _count(1, 64), MATH | FIXED | ROUNDS, "N", UNLISTED)  # the parts of the model that take turns to be sent
    hidden_turns: int = _rounds(None, _count(1, 2), MATH | FIXED | ROUNDS, "N", UNLISTED)  # for each turn of the embedding and the head
    follow_link: bool | None = _rounds(None, parse_switch, FREE | ROUNDS, "", UNLISTED)  # the run began with --link auto
    outer_lr: float | None = _rounds(None, _positive(parse_number), MATH | ROUNDS, "X", "The outer optimizer's learning rate; by default it follows the number of nodes as they come and go.")
    outer_beta: float | None = _rounds(None, _fraction, MATH | ROUNDS, "X", "The outer optimizer's momentum; none by default.")

    @property
    def start_step(self) -> int:
        """The step after which the schedule begins: 0, unless a branch has a schedule of its own."""
        return self.schedule_start[0] if self.schedule_start else 0


@dataclass(frozen=True)
class Choices:
    """What each machine chooses for itself. None of it is ever taken from another machine."""

    out: str = _main(None, _text, CALL | JOIN | COMMON, "DIR", "The folder for checkpoints, metrics and the final model; runs/MODEL-OPT by default.")
    resume: bool = _main(False, parse_switch, CALL | CADENCE | COMMON, "", "Resume the run in --out, or start it if there is none.")

    cache_dir: str | None = _data(None, _text, FREE | ROWS | JOIN, "DIR", "Where tokenized data is cached; ~/.cache/eftdist by default.")
    cache_size: str = _data("8GB", _cache_size, FREE | ROWS | JOIN, "SIZE", "The most that the cache of tokenized data may hold.")

    micro_batch_size: int | None = _run(None, _count(1), FREE | JOIN, "ROWS", "Rows in one forward and backward pass on one rank; by default, as many as fit.")
    precision: str = _run(AUTO, _choice("precision", AUTO, "fp32", "bf16", "bf16-pure"), MATH | KEPT | JOIN, "NAME", "fp32, bf16 (with fp32 master weights), bf16-pure, or auto for bf16 where the GPU or CPU has it.")
    activation_checkpointing: bool | None = _run(None, parse_switch, FREE | JOIN, "", "Recompute each block in backward, to save memory; by default, only if the model does not fit otherwise.")
    offload: str = _run(AUTO, _choice("offload", "auto", "none", "outer", "optimizer"), FREE | JOIN, "NAME", "What to keep in host memory: none, outer (the shared weights), optimizer (its state too), or auto for the least that fits.")
    offload_dir: str | None = _run(None, _text, FREE | JOIN, "DIR", "Map the offloaded state from temporary files in this folder, for hosts with little memory.")
    compile: bool = _run(None, parse_switch, FREE | JOIN, "", "Use torch.compile on the model and the optimizer; by default, if the run is long enough to repay it.")

    tracker: str | None = _record(None, _choice("tracker", "tensorboard", "wandb"), FREE | JOIN, "NAME", "Also log to tensorboard or wandb.")
    diagnostics: bool = _record(False, parse_switch, FREE | CADENCE, "", "Log each layer's norm, angular update, update and residual.")

    reset_lost_shards: bool = _restart(False, parse_switch, CALL | JOIN, "", "Resume even though some ranks' files are gone, with their momentum reset.")
    stop_at: int | None = _restart(None, _count(1), CALL | CADENCE | JOIN, "STEP", "Save and exit after this step; the schedule still runs to --steps.")
    time_limit: float | None = _restart(None, _positive(parse_duration), CALL | JOIN, "TIME", "Save and exit after this long, such as 4h.")
    hours: str | None = _restart(None, _hours, CALL | JOIN | COMMON, "FROM-TO", "Train only during these hours of each day, by this machine's clock, such as 22:00-08:00.")
    when_idle: bool = _restart(False, parse_switch, CALL | JOIN, "", "Save and free the GPU while another program, such as a game, is busy on it, and come back afterwards.")
    max_restarts: int = _restart(0, _count(0), CALL | JOIN, "N", "Restart from the last checkpoint after a failure, up to this many times.")
    rank_timeout: float = _restart(60, _timeout, CALL, "SECONDS", "How long a rank or node may be silent before it counts as lost; 5m works too.")

    nproc: int | None = _spread(None, _count(1, 256), CALL | JOIN, "N", "Processes (ranks) on this node; by default one for each GPU, or one with no GPU.")
    nodes: int | None = _spread(None, _count(1, 2**16), CALL | MEETING | COMMON, "N", "The number of machines in the run; Slurm's count, or 1, by default.")
    node_rank: int | None = _spread(None, _count(0), CALL | MEETING | JOIN, "R", "This node's number, from 0.")
    master_addr: str | None = _spread(None, _text, CALL | MEETING, "HOST", "The address of node 0, or of `eftdist coordinate`.")
    master_port: int | None = _spread(None, _count(1, 65535), CALL | MEETING, "PORT", "A free port on node 0; 29500 by default.")
    join_timeout: float = _spread(900, _timeout, CALL | MEETING | JOIN, "SECONDS", "How long to wait for the other nodes; 1h works too.")
    share: Any = _spread(None, _or_auto(_share), CALL | JOIN, "X|auto", "This node's share of each batch, relative to the other nodes'. By default it follows the node's speed through a coordinator, and is otherwise its number of ranks.")

    invite: str | None = _rounds(None, _text, CALL | MEETING | COMMON, "FILE", "Train through the coordinator of this invite: a file, or its one line. It implies --exchange local, --min-nodes 1 and --resume.")
    share_data: bool = _rounds(False, parse_switch, CALL | COMMON, "", "Send the local files of --data and --val-data through the coordinator, so that `join` needs no copy.")
    anonymous: bool | None = _rounds(None, parse_switch, CALL | JOIN, "", "Leave your name out of the model's card.")
    link: Any = _rounds(None, _or_auto(parse_link), CALL, "UP[/DOWN]|auto", "Choose --sync-every for this link, such as 50mbit, or 20mbit/300mbit for up and down; auto measures it.")
    min_nodes: int | None = _rounds(None, _count(1, 2**16), CALL | MEETING, "K", "Keep training while this many nodes are alive, and let others join.")
    secret_file: str | None = _rounds(None, _text, CALL | MEETING, "FILE", "Only nodes that hold the same secret can join the run or read it.")
# fmt: on


@dataclass(frozen=True)
class Measured:
    """What a node finds out as it starts, where the settings leave it open. Its checkpoints keep both."""

    sync_every: int | None
    node_rank: int | None


@dataclass(frozen=True)
class Settings(Choices, Recipe):
    """A run on this machine. `resolve` fills in each default of None; a setting that is still None is not in use."""


FIELDS = {setting.name: setting for setting in fields(Settings)}
RECIPE = tuple(setting.name for setting in fields(Recipe))


def names_where(scope: Scope) -> list[str]:
    """Lists the settings that have any of these scopes."""
    return [name for name, setting in FIELDS.items() if setting.metadata["scope"] & scope]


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
        if source and key in _STATE_OF_FORMAT_4:
            continue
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
