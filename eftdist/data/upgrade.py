"""The door for data that formats 1 to 4 stored. Those releases tokenized all of a run's rows before its first step."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from eftdist.data.names import is_c4, is_prepared
from eftdist.data.opening import FileChoices
from eftdist.data.reading.pieces import Cursor
from eftdist.data.request import DataRequest
from eftdist.data.stream.position import DataPosition, SourcePosition
from eftdist.data.stream.windows import WindowStart
from eftdist.data.token_folder import MANIFEST, TokenFolder
from eftdist.errors import BadInput, gist

_C4_DOCUMENTS_A_FILE = 356_317
_LEAST_TOKENS_A_DOCUMENT = 400  # on C4's average, under any tokenizer


def _source_position(trail: dict[str, Any], name: str, seed: int) -> SourcePosition:
    """A trail has the end and the seed of each shuffle window. Later epochs took the run's own seed."""
    cuts = tuple(end for end, _ in trail["windows"])
    seeds = tuple(zip((0, *cuts), [*(window_seed for _, window_seed in trail["windows"]), seed], strict=True))
    fingerprint, taken = trail["fingerprint"], trail["fresh"] + trail["repeated"]
    return SourcePosition(name, fingerprint, fingerprint, cuts[-1], taken, seeds=seeds, cuts=cuts)


def read_position(stored: Any, identity: dict[str, Any], step: int = 0) -> DataPosition:
    """Reads the position that any format stored beside this identity. Format 1 stored none, so that follows from
    `step`."""
    if isinstance(stored, dict) and "trails" not in stored:
        return DataPosition.from_json(stored)
    try:
        rows, batch_size, seed = identity.get("train_rows", {}), identity["batch_size"], identity["seed"]
        if stored is None:
            trail = {"fingerprint": rows["content"], "fresh": step * batch_size, "repeated": 0}
            trail["windows"] = [[int(rows["content"].partition(":")[0]), seed]]
            stored = {"step": step, "trails": [trail], "weights": [1], "dealt": step * batch_size}
        names = [Path(name).name for name in rows.get("name", "").split(", ")] + [""] * len(stored["trails"])
        sources = tuple(
            _source_position(trail, name, seed) for trail, name in zip(stored["trails"], names, strict=False)
        )
        position = DataPosition(stored["step"], batch_size, seed, tuple(stored["weights"]), stored["dealt"], sources)
    except (LookupError, TypeError, ValueError) as error:
        raise BadInput(f"the position in the data is damaged: {gist(error)}") from error
    return DataPosition.from_json(position.as_json())


def cache_entries(cache_dir: Path) -> Iterator[TokenFolder]:
    for manifest in sorted(cache_dir.glob(f"*/{MANIFEST}")):
        with suppress(BadInput, OSError):  # a damaged entry is as good as a deleted one
            yield TokenFolder.open(manifest.parent)


def _entry_of(known: SourcePosition, request: DataRequest) -> Iterator[TokenFolder]:
    for folder in cache_entries(request.cache_dir):
        with suppress(BadInput, OSError):
            manifest = folder.manifest
            if (manifest.seq_len, manifest.pack) == (request.seq_len, request.pack) and folder.holds(known):
                folder.verify("train")
                folder.validation(request.eval_rows)
                yield folder


def _is_unchanged(name: str, folder: TokenFolder, request: DataRequest) -> bool:
    made = (folder.path / MANIFEST).stat().st_mtime
    choices = FileChoices.of(replace(request, data=[name], val_data=())).data[name]
    return folder.manifest.source == name and all(each.file.path.stat().st_mtime <= made for each in choices)


def stored_tokens(request: DataRequest, own: DataPosition) -> dict[str, TokenFolder]:
    """Finds the cache's entries on which a run of an earlier release resumes, by the names of their sources."""
    found = {}
    for name, known in zip(request.data, own.own_sources, strict=False):
        if known.cuts and not is_prepared(name):
            for folder in _entry_of(known, request):
                found[name] = folder
                break
    if request.val_data and len(found) < len(request.data):  # each entry holds the rows of --val-data for all
        return {}
    return found


def inherited_tokens(request: DataRequest, parent: DataPosition, rows: Sequence[int]) -> dict[str, TokenFolder]:
    """Finds the entries on which a branch of such a run can take `rows` more rows of each source."""
    found = {}
    for name, more in zip(request.data, rows, strict=True):
        for known in parent.sources:
            if request.val_data or is_prepared(name) or not known.cuts or known.name != Path(name).name:
                continue
            for folder in _entry_of(known, request):
                if (
                    folder.covers(known.taken + more)
                    and not folder.findings.chats
                    and _is_unchanged(name, folder, request)
                ):
                    found[name] = folder
    return found


def first_unread_window(name: str, known: SourcePosition, request: DataRequest) -> WindowStart:
    """Only C4 is still read in the same order, so only there can the files that such a run has read be passed over."""
    if not is_c4(name):
        return WindowStart()
    documents = known.cuts[-1] * request.seq_len / _LEAST_TOKENS_A_DOCUMENT if request.pack else known.cuts[-1]
    return WindowStart(number=1, cursor=Cursor(opened=math.ceil(documents / _C4_DOCUMENTS_A_FILE)))
