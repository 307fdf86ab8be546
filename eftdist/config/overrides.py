"""What the user asked for, in a config file and as flags. No torch is imported, so mistakes show at once."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from eftdist.config.settings import RULE_FILE, RULE_SETTINGS, Settings, flag, parse
from eftdist.config_files import find_config, read_mapping
from eftdist.data.cache import Request, is_prepared
from eftdist.data.sources import is_hub_id
from eftdist.data.store import Store
from eftdist.data.tokenizer import load_tokenizer, saved_tokenizer
from eftdist.errors import BadInput
from eftdist.models.shapes import find_model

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
    for name in RULE_SETTINGS:
        if RULE_FILE.fullmatch(from_file.get(name) or "") and name not in flags:
            raise BadInput(
                f"a config file cannot run code. If you trust that file, pass {flag(name)} {from_file[name]}"
            )


def _absolute(values: Values) -> Values:
    """config.yaml must mean the same from any working directory."""
    values = dict(values)
    for name in values.keys() & {"data", "val_data", "tokenizer", "cache_dir", "fork_from", "out"}:
        text = values[name]
        if name in _NAMES and text.lower() in _NAMES[name]:
            values[name] = text.lower()
        elif name not in _NAMES or Path(text).exists() or not (is_hub_id(text) or text.replace("-", "").isalnum()):
            values[name] = str(Path(text).expanduser().absolute())
    for name in RULE_SETTINGS:
        if match := RULE_FILE.fullmatch(values.get(name, "")):
            values[name] = f"{Path(match[1]).expanduser().absolute()}:{match[2]}"
    return values | ({"model": find_model(values["model"])} if "model" in values else {})


@dataclass(frozen=True)
class Overrides:
    """Parsed, with absolute paths, and with nothing filled in. `resolve` makes `Settings` of them."""

    values: Values

    @classmethod
    def read(cls, config: str | None, flags: Values) -> Self:
        """`flags` are parsed, and win over the file."""
        from_file = read_config(config) if config else {}
        refuse_code_from_files(from_file, flags)
        return cls(_absolute(merge(from_file, flags)))


def with_prepared(values: Values) -> Values:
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


def as_settings(values: Values) -> Settings:
    settings = Settings(**values)
    if settings.tokens:
        settings = replace(settings, steps=math.ceil(settings.tokens / (settings.batch_size * settings.seq_len)))
    return settings


def data_settings(config: str | None, flags: Values) -> Settings:
    """As much as `prepare` and `eval` need: no rule, and no machine."""
    return as_settings(with_prepared(_absolute(merge(read_config(config) if config else {}, flags))))


def data_request(settings: Settings) -> Request:
    names = ("data", "val_data", "text_column", "tokenizer", "seq_len", "pack", "cache_dir")
    source = {name: getattr(settings, name) for name in names}
    return Request(**source, train_rows=settings.steps * settings.batch_size, val_rows=settings.eval_rows)
