"""All that a node makes ready before its ranks start, and what makes two runs the same run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import LlamaConfig

from eftdist.checkpoint.run_folder import RunFolder
from eftdist.cluster.hardware import Machine
from eftdist.config.overrides import data_request
from eftdist.config.settings import FIELDS, MATH, RULE_FILE, Settings, flag, names_where
from eftdist.config_files import read_mapping
from eftdist.data.cache import is_prepared, prepare
from eftdist.data.rows import Rows
from eftdist.data.store import Store
from eftdist.data.tokenizer import T5_SIZE, load_tokenizer, saved_tokenizer
from eftdist.errors import BadInput
from eftdist.models.shapes import padded_vocabulary, shape_of
from eftdist.models.weights import check_weights, llama_config
from eftdist.reporter import Reporter
from eftdist.storage import file_digest

# Known by content. A path may differ between nodes and over time, and the same path may come to hold something else.
_BY_CONTENT = {"rule": "opt", "tokenizer": "tokenizer", "train_rows": "data", "validation_rows": "val_data"}


@dataclass(frozen=True)
class Job:
    settings: Settings
    machine: Machine
    store: Store
    llama: LlamaConfig
    identity: dict[str, Any]  # equal where the mathematics is equal

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.settings.out))

    def rows(self, split: str) -> Rows:
        request = data_request(self.settings)
        return Rows(self.store, split, request.train_rows if split == "train" else request.val_rows)


def mathematics(settings: Settings) -> dict[str, Any]:
    values = {name: getattr(settings, name) for name in names_where(MATH)}
    return values | {"opt": settings.opt.rpartition(":")[2]}


def differences(first: dict[str, Any], second: dict[str, Any]) -> list[tuple[str, str, str]]:
    """What differs between two identities: its name for the user, and both values."""
    found = []
    for name in (name for name in first if name in second):
        one, other = first[name], second[name]
        if name in _BY_CONTENT and one["content"] != other["content"]:
            shown = (f"{each['name']} ({each['content']})" for each in (one, other))
            found.append((f"the {name.replace('_', ' ')}", *shown))
        elif name not in _BY_CONTENT and one != other:
            found.append((flag(name) if name in FIELDS else f"the {name}", str(one), str(other)))
    return found  # type: ignore[return-value]


def check_unchanged(before: dict[str, Any], now: dict[str, Any], folder: Path) -> None:
    if changes := [f"{name} was {old} and is now {new}" for name, old, new in differences(before, now)]:
        raise BadInput(
            f"cannot resume {folder} with other mathematics: {'; '.join(changes)}. "
            "To go on from its weights with new settings, use --fork-from and another --out."
        )


def _vocabulary(settings: Settings, tokens: int) -> int:
    """A fork keeps its source's tables as they are."""
    if not settings.fork_from:
        return padded_vocabulary(tokens)
    saved = Path(settings.out).glob("checkpoints/step-*[0-9]/config.json")
    config = next(saved, Path(settings.fork_from, "config.json"))
    size = read_mapping(config).get("vocab_size", 0)
    if size < tokens:
        raise BadInput(f"{config} has a vocabulary of {size:,}, and the tokenizer needs {tokens:,}")
    return size


def planned_vocabulary(settings: Settings) -> int:
    """Without preparing any data and, for the default tokenizer, without the network."""
    if is_prepared(settings.data):
        return _vocabulary(settings, saved_tokenizer(Path(settings.data)).size)
    return _vocabulary(settings, T5_SIZE if settings.tokenizer == "t5" else load_tokenizer(settings.tokenizer).size)


def make_job(settings: Settings, machine: Machine, reporter: Reporter) -> Job:
    shape = shape_of(settings.model)
    checked = llama_config(shape, planned_vocabulary(settings), settings.seq_len, 0)  # before the long work
    if settings.fork_from and not any(Path(settings.out).glob("checkpoints/step-*[0-9]")):
        check_weights(checked, Path(settings.fork_from))
    request = data_request(settings)
    store = prepare(request, reporter)
    tokenizer, rule_file = saved_tokenizer(store.folder), RULE_FILE.fullmatch(settings.opt)
    contents = {
        "rule": file_digest(Path(rule_file[1]))[:16] if rule_file else settings.opt,
        "tokenizer": tokenizer.identity(),
        "train_rows": store.checksum("train", min(request.train_rows, store.rows("train"))),
        "validation_rows": store.checksum("validation", min(request.val_rows, store.rows("validation"))),
    }
    identity = mathematics(settings)
    for name, content in contents.items():
        identity[name] = {"name": getattr(settings, _BY_CONTENT[name]) or settings.data, "content": content}
    llama = llama_config(shape, checked.vocab_size, settings.seq_len, tokenizer.end)
    return Job(settings, machine, store, llama, identity)
