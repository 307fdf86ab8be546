"""Checkpoints on the disk: their names, their checksums, and getting a model out of one. See docs/architecture.md."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from eftdist.data.tokenizer import TOKENIZER_FILES
from eftdist.errors import BadInput
from eftdist.models import hub
from eftdist.models.side_files import SIDE_FILES
from eftdist.reporter import Reporter
from eftdist.storage import NewerFormat, digest, file_digest, read_versioned, write_json

FORMAT_VERSION = 5
MANIFEST = "checkpoint.json"
PARTIAL = ".partial"
# With these, every checkpoint is a transformers folder too.
MODEL_FILES = ("config.json", "model.safetensors", *TOKENIZER_FILES)
# Where transformers wrote the folder, the last two hold what we put in tokenizer_config.json.
OPTIONAL_FILES = (*(x for x in SIDE_FILES if x not in MODEL_FILES), "chat_template.jinja", "special_tokens_map.json")


def step_folder(checkpoints: Path, step: int, suffix: str = "") -> Path:
    return checkpoints / f"step-{step:08}{suffix}"


def shard_file(rank: int) -> str:
    return f"rank-{rank:05}.safetensors"


def saved_steps(checkpoints: Path) -> dict[int, Path]:
    found = (re.fullmatch(r"step-(\d{8,})", path.name) for path in checkpoints.glob("step-*"))
    return dict(sorted((int(match[1]), checkpoints / match[0]) for match in found if match))


def write_manifest(folder: Path, content: dict[str, Any]) -> None:
    content = {"format_version": FORMAT_VERSION} | content
    write_json(folder / MANIFEST, content | {"checksum": digest(content)})


def read_manifest(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST).is_file():
        raise BadInput(f"{folder / MANIFEST} is missing")
    manifest = read_versioned(folder / MANIFEST, FORMAT_VERSION)
    if manifest.pop("checksum", None) != digest(manifest):
        raise BadInput(f"{folder / MANIFEST} is damaged")
    return manifest


def verify(folder: Path, manifest: dict[str, Any], names: Iterable[str]) -> None:
    for name in names:
        if not (folder / name).is_file():
            raise BadInput(f"{folder / name} is missing")
        if file_digest(folder / name) != manifest["files"][name]:
            raise BadInput(f"{folder / name} is damaged")


def verify_own(folder: Path, manifest: dict[str, Any]) -> None:
    """Verifies every file except the ranks' shards that lie on other nodes' disks."""
    verify(folder, manifest, [x for x in manifest["files"] if not x.startswith("rank-") or (folder / x).exists()])


def newest_manifest(checkpoints: Path) -> dict[str, Any]:
    """Gives the newest manifest that is intact, or an empty one."""
    for folder in reversed(saved_steps(checkpoints).values()):
        with _unless_damaged():
            return read_manifest(folder)
    return {}


def newest_with(checkpoints: Path, names: Iterable[str]) -> Path | None:
    """Finds the newest checkpoint in which these files are intact."""
    for folder in reversed(saved_steps(checkpoints).values()):
        with _unless_damaged():
            verify(folder, read_manifest(folder), names)
            return folder
    return None


@contextmanager
def _unless_damaged() -> Iterator[None]:
    try:
        yield
    except NewerFormat:
        raise
    except BadInput:
        pass


def _verify_model(checkpoint: Path) -> None:
    manifest = read_manifest(checkpoint)
    verify(checkpoint, manifest, [*MODEL_FILES, *(name for name in OPTIONAL_FILES if name in manifest["files"])])


def find_weights(path: Path, reporter: Reporter) -> Path:
    """Finds the transformers folder that a run, a checkpoint, such a folder or a hub id stands for. A run's is its
    final model, or else its newest intact checkpoint."""
    if published := hub.hub_id(path):
        return hub.download(published, hub.WHOLE)
    if (path / MANIFEST).exists():
        _verify_model(path)
        return path
    for folder in (path, path / "model"):
        if (folder / "config.json").is_file():
            return folder
    for folder in reversed((saved_steps(path / "checkpoints") or saved_steps(path)).values()):
        try:
            _verify_model(folder)
            return folder
        except NewerFormat:
            raise
        except BadInput as error:
            reporter.warn(f"{error}; trying the checkpoint before it")
    raise BadInput(f"{path} is not a run with a sound checkpoint, a checkpoint, a transformers folder or a hub id")
