"""What the user asked for, in a config file and as flags. No torch is imported, so mistakes show at once."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from eftdist.config_files import find_config, read_mapping
from eftdist.data.chat_template import find_template, with_template
from eftdist.data.mixture import lowest_terms
from eftdist.data.names import is_c4, is_hub_id, is_prepared
from eftdist.data.request import DataRequest, default_cache_dir
from eftdist.data.start import Draw
from eftdist.data.token_folder import MANIFEST, TokenFolder
from eftdist.data.tokenizer import GPT2, Tokenizer, load_tokenizer, saved_tokenizer
from eftdist.errors import BadInput
from eftdist.models.shapes import find_model
from eftdist.run.config.settings import AUTO, LENGTH, RULE, RULE_FILE, Settings, flag, names_where, parse
from eftdist.units import parse_bytes

Values = dict[str, Any]
_NODE_TOKENS = 2**16  # in a step of `--batch-size auto`
_LONGEST_WITHOUT_VALIDATION = 3000  # steps
SPARE_ROWS = 1.5  # times the rows that a budget should take are its greatest length, since more nodes may come
_GOES_WITH = {
    "fork_from": ("tokenizer", "shapes", "init"),  # these are for training from scratch
    "opt": ("lr", "init", "rest_opt", "beta", "lead", "polar_express", "weight_decay", "no_decay"),
    "budget": ("steps", "tokens"),
    "epochs": ("steps", "tokens"),
    "steps": ("epochs",),
    "tokens": ("epochs",),
    "schedule": ("decay_steps", "min_lr"),
}
_NAMES = {"data": ("c4", "builtin"), "val_data": ("c4", "builtin"), "tokenizer": ("t5", "bytes")}


def read_config(name: str) -> Values:
    path = find_config(name, "recipes")
    return parse(read_mapping(path), str(path))


def merge(lower: Values, upper: Values) -> Values:
    lengths = names_where(LENGTH)
    replaced = lengths if upper.keys() & lengths else []
    return {name: value for name, value in lower.items() if name not in replaced} | upper


def without_auto(given: Values) -> Values:
    """For a run that goes on from stored settings, `auto` means what it chose then."""
    return {name: x for name, x in given.items() if not (name in ("batch_size", "precision") and x == AUTO)}


def refuse_code_from_files(from_file: Values, flags: Values) -> None:
    """A config may come from anyone, so only the command line can name code to run."""
    for name in names_where(RULE):
        if RULE_FILE.fullmatch(from_file.get(name) or "") and name not in flags:
            raise BadInput(
                f"a config file cannot run code. If you trust that file, pass {flag(name)} {from_file[name]}"
            )


def _absolute_path(name: str, text: str) -> str:
    if name in _NAMES and text.lower() in _NAMES[name]:
        return text.lower()
    local = name not in _NAMES or Path(text).exists() or not (is_hub_id(text) or text.replace("-", "").isalnum())
    return str(Path(text).expanduser().absolute()) if local else text


def sources(data: str | list[str] | None) -> list[str]:
    """Lists the names in --data or --val-data."""
    if isinstance(data, list):
        return data
    return [data] if data else []


def _absolute(values: Values) -> Values:
    """Makes paths absolute, since config.yaml must mean the same from any working directory."""
    values = dict(values)
    for name in values.keys() & {"data", "val_data", "tokenizer", "cache_dir", "fork_from", "branch_from", "out"}:
        paths = [_absolute_path(name, text) for text in sources(values[name])]
        values[name] = paths if len(paths) > 1 else paths[0]
    for name in names_where(RULE):
        if match := RULE_FILE.fullmatch(values.get(name, "")):
            values[name] = f"{Path(match[1]).expanduser().absolute()}:{match[2]}"
    if "chat_template" in values:
        values["chat_template"] = find_template(values["chat_template"])
    return values | ({"model": find_model(values["model"])} if "model" in values else {})


def _suited_to(typed: Values, recipe: Values) -> Values:
    """Leaves out the parts of a built-in recipe that were tuned for something that the user has replaced."""
    unsuited: list[str] = []
    for name, tuned_for_it in _GOES_WITH.items():
        if name in typed and typed[name] != recipe.get(name):
            unsuited += tuned_for_it
    return {name: value for name, value in recipe.items() if name not in unsuited and name not in typed}


@dataclass(frozen=True)
class Asked:
    """What the user asked for, parsed and with absolute paths. `resolve` makes settings of it."""

    typed: Values  # as flags, or in the user's own config file
    suggested: Values = field(default_factory=dict)  # by a built-in recipe

    @classmethod
    def read(cls, config: str | None, flags: Values) -> Self:
        """`flags` are parsed, and win over the file."""
        from_file = read_config(config) if config else {}
        refuse_code_from_files(from_file, flags)
        if config and not Path(config).is_file():
            return cls(_absolute(flags)).with_recipe(from_file)
        return cls(_absolute(merge(from_file, flags)))

    @property
    def values(self) -> Values:
        return merge(self.suggested, self.typed)

    def with_values(self, values: Values) -> Self:
        """These values win over all others."""
        return replace(self, typed=merge(self.typed, values))

    def with_recipe(self, recipe: Values) -> Self:
        """The recipe only fills in what is still open."""
        suited = _absolute(_suited_to(self.values, recipe))
        return replace(self, suggested=merge(suited, self.suggested))

    @property
    def types_length(self) -> bool:
        return bool(self.typed.keys() & names_where(LENGTH))


def prepared_folder(data: str | list[str]) -> Path | None:
    return next((Path(name) for name in sources(data) if is_prepared(name)), None)


def _fits(asked: Tokenizer, prepared: Tokenizer) -> bool:
    """The folder's chat template may have added tokens."""
    template = prepared.chat_template if isinstance(prepared.chat_template, str) else None
    return asked.gives_same_ids(prepared) or with_template(asked, template).gives_same_ids(prepared)


def with_prepared(values: Values) -> Values:
    """Takes the tokenizer and the row format from a prepared folder, and refuses flags that contradict them."""
    if not (folder := prepared_folder(values.get("data", ""))):
        return values
    manifest = TokenFolder.open(folder).manifest
    for name in ("seq_len", "pack"):
        if values.get(name, getattr(manifest, name)) != getattr(manifest, name):
            raise BadInput(f"{folder} was prepared with {flag(name)} {getattr(manifest, name)}, not {values[name]}")
    asked = values.get("tokenizer", manifest.tokenizer)
    if asked != manifest.tokenizer and not _fits(load_tokenizer(asked), saved_tokenizer(folder)):
        raise BadInput(f"{folder} was prepared with the tokenizer {manifest.tokenizer}, not {asked}")
    return values | {"seq_len": manifest.seq_len, "pack": manifest.pack, "tokenizer": manifest.tokenizer}


def auto_batch_size(values: Values, on_gpus: bool = True, ranks: int = 1) -> int:
    """Chooses `--batch-size auto`. Nodes with different GPUs must agree, so with several only their number counts."""
    nodes = values.get("nodes") or 1
    tokens = _NODE_TOKENS * (nodes if nodes > 1 else max(1, ranks // 2)) // (1 if on_gpus else 8)
    return max(tokens // values.get("seq_len", Settings.seq_len), ranks if nodes == 1 else nodes)


def _steps(given: Any, whole: int) -> Any:
    """`given` is a number of steps, or a percentage of `whole`."""
    if isinstance(given, str):
        return math.ceil(whole * float(given.removesuffix("%")) / 100)
    return given


def usual_eval_every(s: Settings) -> int:
    """Spaces about ten validations over a run, unless they would take more rows than the training between them."""
    steps = max((s.steps - s.start_step) // 10, math.ceil(s.eval_rows / s.batch_size))
    return min(int(float(f"{steps:.2g}")), _LONGEST_WITHOUT_VALIDATION)


def _with_data_defaults(values: Values) -> Values:
    """The defaults in `Settings` are the paper's, for C4. Any other data is kept whole."""
    is_paper = all(map(is_c4, sources(values.get("data", Settings.data))))
    return ({} if is_paper else {"tokenizer": GPT2, "pack": True}) | {"may_cut_chats": "seq_len" in values} | values


def as_settings(values: Values) -> Settings:
    values = _with_data_defaults(values)
    if values.get("batch_size") == AUTO:
        values = values | {"batch_size": auto_batch_size(values)}
    settings = Settings(**values)
    if settings.tokens:
        settings = replace(settings, steps=math.ceil(settings.tokens / (settings.batch_size * settings.seq_len)))
    steps = settings.steps - settings.start_step
    warmup = _steps(settings.warmup, steps)
    decay_steps = _steps(settings.decay_steps, steps - (steps // 10 if warmup is None else warmup))
    if settings.eval_every is None:
        settings = replace(settings, eval_every=usual_eval_every(settings))
    return replace(settings, warmup=warmup, decay_steps=decay_steps or None)


def data_settings(config: str | None, flags: Values, extended: Path | None = None) -> Settings:
    """Resolves only what `prepare` and `eval` need, which depends on no optimizer and no machine. A folder that is
    being `extended` keeps its tokenizer and its packing."""
    values = _absolute(merge(read_config(config) if config else {}, flags))
    if extended and (extended / MANIFEST).is_file():
        manifest = TokenFolder.open(extended).manifest
        values = {"tokenizer": manifest.tokenizer, "pack": manifest.pack} | values
    return as_settings(with_prepared(values))


def data_request(s: Settings) -> DataRequest:
    return DataRequest(
        sources(s.data),
        s.tokenizer,
        s.seq_len,
        s.pack,
        s.eval_rows,
        val_data=sources(s.val_data),
        text_column=s.text_column,
        txt_documents=s.txt_documents,
        chat_template=s.chat_template,
        commits=s.commits or {},
        may_cut_chats=s.may_cut_chats,
        cache_dir=Path(s.cache_dir or default_cache_dir()),
        cache_size=parse_bytes(s.cache_size),
    )


def data_draw(s: Settings) -> Draw:
    return Draw(s.steps, s.batch_size, s.seed, tuple(lowest_terms(s.mix, len(sources(s.data)))))
