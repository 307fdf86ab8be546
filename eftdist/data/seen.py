"""Finds the rows whose documents a run has trained on, among the run's tokens that are still at hand."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from eftdist.data import upgrade
from eftdist.data.opening import window_cache
from eftdist.data.overlap import row_spans, shared_documents
from eftdist.data.request import DataRequest
from eftdist.data.rows import Rows
from eftdist.data.stream.position import DataPosition, Landmark, SourcePosition
from eftdist.data.stream.row_stream import PlacedWindow
from eftdist.data.stream.windows import Window, WindowInfo, WindowStart
from eftdist.data.token_folder import CutFolder, TokenFolder
from eftdist.errors import BadInput


def _windows_at_hand(known: SourcePosition, folders: Sequence[TokenFolder], request: DataRequest) -> Iterator[Window]:
    for folder in folders:
        with suppress(BadInput):  # a damaged folder adds nothing
            if folder.holds(known):
                yield from (CutFolder(folder, known.cuts, "").load(WindowStart(n)) for n in range(len(known.cuts)))
            elif folder.manifest.rows_id == known.rows_id:
                yield from (folder.load(each.info.start) for each in folder.manifest.windows or [])
    for entry in window_cache(request).entries(known.rows_id):
        yield Window(msgspec.json.decode(entry.info, type=WindowInfo), entry.rows)


def _rows_taken(window: Window, known: SourcePosition) -> np.ndarray:
    """Marks the rows of a window that the run has taken."""
    landmark, start = known.landmark, window.info.start
    if known.cuts:
        landmark = Landmark(0, window.rows.first, start)
    is_past = landmark.epoch > 0 or known.first_landmark.start.number <= start.number < landmark.start.number
    taken = np.full(window.info.rows, is_past)
    if start.number == landmark.start.number:
        rows = np.arange(landmark.first_row, min(known.taken, landmark.first_row + window.info.rows))
        taken[PlacedWindow(landmark, window).indices(rows, known)] = True
    return taken


def trained_on(rows: Rows, position: DataPosition, request: DataRequest) -> int:
    """Counts how many of `rows` hold a document that the run of `request`, or an ancestor, had trained on by
    `position`. Nothing is tokenized, so tokens that have left the cache add nothing, and the count is a floor."""
    folders = list(upgrade.cache_entries(request.cache_dir))
    for name in request.data:
        with suppress(BadInput, OSError):  # most sources are no token folder
            folders.append(TokenFolder.open(Path(name)))
    is_seen = np.zeros(rows.count, bool)
    for known in position.sources:
        for window in _windows_at_hand(known, folders, request):
            ours, theirs = shared_documents(rows, window.rows)
            taken = _rows_taken(window, known)
            for own_span, their_span in zip(row_spans(rows, ours), row_spans(window.rows, theirs), strict=True):
                is_seen[own_span] |= taken[their_span].any()
    return int(is_seen.sum())
