"""Finds where a run starts in each of its sources: at their beginning, or where it or its parent has left off."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

from eftdist.data import upgrade
from eftdist.data.coverage import check_first_rows
from eftdist.data.mixture import rows_by_source
from eftdist.data.opening import OpenSource
from eftdist.data.request import DataRequest
from eftdist.data.stream.position import DataPosition, Landmark, SourcePosition
from eftdist.data.stream.streamed import StreamedSource
from eftdist.data.stream.windows import Window, WindowStart
from eftdist.data.token_folder import CutFolder, TokenFolder
from eftdist.errors import BadInput
from eftdist.reporter import Reporter


@dataclass(frozen=True)
class Draw:
    """How a run draws its rows."""

    last_step: int
    batch_size: int
    seed: int
    weights: tuple[int, ...]

    def rows_after(self, step: int) -> list[int]:
        """Gives the most rows that each source may give after `step`. A mixture's counts depend on where it began."""
        counts = rows_by_source(self.weights, (self.last_step - step) * self.batch_size)
        return [count + 2 * (len(counts) > 1 and step > 0) for count in counts]


def _windowless(source: OpenSource) -> TokenFolder | None:
    folder = source.tokens
    return folder if isinstance(folder, TokenFolder) and folder.manifest.windows is None else None


def _ids(source: OpenSource) -> tuple[str, str]:
    if isinstance(source.tokens, TokenFolder):
        return source.tokens.manifest.source_id, source.tokens.manifest.rows_id
    return source.tokens.source.id, source.tokens.rows_id


def _is_source_of(known: SourcePosition, source: OpenSource) -> bool:
    folder = _windowless(source)
    if folder:
        return folder.holds(known)
    return known.source_id == _ids(source)[0]


class _Starts:
    def __init__(self, request: DataRequest, draw: Draw, reporter: Reporter) -> None:
        self._request, self._seed, self._reporter = request, draw.seed, reporter
        self.largest_id = 0  # in the windows that have been looked at

    def _window(self, source: OpenSource, start: WindowStart) -> Window:
        if isinstance(source.tokens, StreamedSource):
            task = f"Tokenizing the first rows of {Path(source.name).name}"
            self._reporter.progress(task, 0, 1)
            window = source.tokens.make(start, strict=start.number == 0)
            self._reporter.progress(task, 1, 1)
            return window
        return source.tokens.load(start)

    def _checked(self, source: OpenSource, window: Window) -> Window:
        check_first_rows(source, window, self._request, self._reporter)
        self.largest_id = max(self.largest_id, window.rows.largest_id())
        return window

    def _with_cut(self, source: OpenSource, folder: TokenFolder, known: SourcePosition, rows: int) -> SourcePosition:
        """Adds a cut for the rows that the earlier cuts cannot supply."""
        folder.verify("train")
        stored_rows = folder.whole_split("train").count
        end, cuts = min(max(1, known.taken + rows), stored_rows), known.cuts
        if not cuts or end > cuts[-1]:
            cuts += (end,)
        window = self._checked(source, CutFolder(folder, cuts, source.name).load(WindowStart()))
        rows_id = folder.fingerprint(cuts[-1])
        known = replace(known, source_id=known.source_id or rows_id, rows_id=rows_id, cuts=cuts)
        return replace(known, epoch_rows=stored_rows, has_chats=window.info.findings.chats > 0)

    def _at_window(self, source: OpenSource, known: SourcePosition, start: WindowStart, epoch: int) -> SourcePosition:
        """Makes a window's first row the source's next."""
        info = self._checked(source, self._window(source, start)).info
        return SourcePosition(
            Path(source.name).name,
            *_ids(source),
            info.epoch_rows,
            known.taken,
            known.earlier_epochs,
            seeds=((0, self._seed),),
            landmark=Landmark(epoch, known.taken, start, info.checksum),
            has_chats=info.findings.chats > 0,
            first_landmark=Landmark(epoch, 0, start),
            stored_id=known.stored_id,
        )

    def fresh(self, source: OpenSource, rows: int) -> SourcePosition:
        unread = SourcePosition(Path(source.name).name, _ids(source)[0], "", 1, seeds=((0, self._seed),))
        folder = _windowless(source)
        if folder:
            return self._with_cut(source, folder, unread, rows)
        return self._at_window(source, unread, WindowStart(), 0)

    def without_stored_tokens(self, source: OpenSource, known: SourcePosition) -> SourcePosition:
        self._reporter.warn(
            f"an earlier release began this run, and the tokens that it stored of {source.name} are gone or used up. "
            "The source is read afresh, so some rows may come again, and the validation rows may differ."
        )
        start = WindowStart()
        if isinstance(source.tokens, StreamedSource):
            start = upgrade.first_unread_window(source.name, known, self._request)
        return self._at_window(source, replace(known, stored_id=known.source_id), start, 0)

    def resumed(self, source: OpenSource, known: SourcePosition, rows: int) -> SourcePosition:
        folder = _windowless(source)
        if not _is_source_of(known, source):
            if known.cuts and not folder:
                return self.without_stored_tokens(source, known)
            return self.fresh(source, rows)  # which has another id, so that the run's identity refuses it
        if folder:
            folder.verify("train")
            return replace(known, has_chats=folder.findings.chats > 0)
        return replace(known, rows_id=_ids(source)[1])  # the landmark's checksum will show if the rows differ

    def _past_read_text(self, source: OpenSource, known: SourcePosition) -> SourcePosition:
        """Rows of another length, or under another template, do not line up with the parent's. Windows hold the same
        text whatever their rows, so the branch begins with the first window that the parent had not begun."""
        epoch, start = known.landmark.epoch, known.landmark.start
        share_read = start.share_read + (known.taken - known.landmark.first_row) / known.epoch_rows
        while start.share_read < share_read:
            following = self._window(source, start).info.next
            if following is None:
                self._reporter.warn(f"the rows of {source.name} differ from the parent's, so some text may come again")
                epoch, start = epoch + max(1, int(share_read)), WindowStart()
                break
            start = following
        return self._at_window(source, replace(known, taken=0, earlier_epochs=known.epochs), start, epoch)

    def branched(self, source: OpenSource, known: SourcePosition, rows: int) -> SourcePosition:
        seeds = [each for each in known.seeds if each[0] < known.taken]
        if not seeds or seeds[-1][1] != self._seed:
            seeds.append((known.taken, self._seed))
        known = replace(known, name=Path(source.name).name, seeds=tuple(seeds))
        folder = _windowless(source)
        if folder:
            return self._with_cut(source, folder, known, rows)
        window = self._window(source, known.landmark.start)
        is_unchecked = known.landmark.checksum is None and known.rows_id == _ids(source)[1]
        if window.info.checksum != known.landmark.checksum and not is_unchecked:
            return self._past_read_text(source, known)
        self._checked(source, window)
        return replace(known, rows_id=_ids(source)[1])

    def unrecognized(self, source: OpenSource, earlier: Sequence[SourcePosition], rows: int) -> SourcePosition:
        namesakes = [known for known in earlier if known.name == Path(source.name).name]
        if not namesakes:
            self._reporter.note(f"{source.name} is not a source of an earlier run, so it is read from its start.")
            return self.fresh(source, rows)
        self._reporter.warn(
            f"{source.name} has changed since an earlier run read it, or an earlier release read it. "
            "The source is read afresh, so some rows may come again."
        )
        return self.fresh(source, rows)


def _branch_positions(
    starts: _Starts, sources: Sequence[OpenSource], parent: DataPosition, draw: Draw
) -> tuple[SourcePosition, ...]:
    own, unused = [], list(parent.sources)
    for source, rows in zip(sources, draw.rows_after(parent.step), strict=True):
        known = next((each for each in unused if _is_source_of(each, source)), None)
        if known:
            own.append(starts.branched(source, known, rows))
        elif not _windowless(source):
            known = next((each for each in unused if each.cuts and each.name == Path(source.name).name), None)
            own.append(
                starts.without_stored_tokens(source, known) if known else starts.unrecognized(source, unused, rows)
            )
        else:
            own.append(starts.unrecognized(source, unused, rows))
        unused = [each for each in unused if each is not known]
    return (*own, *unused)


def _check_supply(sources: Sequence[OpenSource], position: DataPosition, last_step: int) -> None:
    """Refuses a folder that is damaged. Refuses one with too few rows too, because repeating them would give another
    result than its source does."""
    for source, known, taken in zip(sources, position.own_sources, position.taken_at(last_step), strict=True):
        folder = source.tokens
        if not isinstance(folder, TokenFolder):
            continue
        needed = taken
        if not known.cuts:
            needed += folder.rows_before(known.landmark.start) - known.landmark.first_row
        if not folder.covers(needed):
            way = "Extend it by the `eftdist prepare` that made it" if not known.cuts else "Prepare a new folder"
            raise BadInput(
                f"{source.name} holds {folder.train_rows:,} training rows, and this run needs {needed:,}. {way}, "
                "with its source as --data, and with this run's --steps and --batch-size."
            )
        folder.verify_windows(known.landmark.start, needed)


def find_start(
    sources: Sequence[OpenSource],
    request: DataRequest,
    draw: Draw,
    reporter: Reporter,
    own: DataPosition | None = None,
    parent: DataPosition | None = None,
) -> tuple[DataPosition, int]:
    """`own` is any position that this run has had, and `parent` is the position that a branch goes on from. Gives the
    run's position, and the largest token id that was seen on the way."""
    starts = _Starts(request, draw, reporter)
    if own and len(own.weights) == len(sources):
        resumed = map(starts.resumed, sources, own.own_sources, draw.rows_after(0))
        position = replace(own, sources=(*resumed, *own.sources[len(sources) :]))
    elif parent:
        if draw.last_step <= parent.step:
            raise BadInput(f"the branch starts after step {parent.step:,}, so --steps must be more than that")
        branched = _branch_positions(starts, sources, parent, draw)
        position = DataPosition(parent.step, draw.batch_size, draw.seed, draw.weights, 0, branched)
        if position.has_same_sources(parent):
            position = replace(position, dealt=parent.dealt)
    else:
        fresh = tuple(map(starts.fresh, sources, draw.rows_after(0)))
        position = DataPosition(0, draw.batch_size, draw.seed, draw.weights, 0, fresh)
    for (one, ours), (other, theirs) in combinations(zip(sources, position.own_sources, strict=True), 2):
        if ours.source_id == theirs.source_id:
            raise BadInput(f"{one.name} and {other.name} are the same source. Name it once, and weigh it with --mix.")
    _check_supply(sources, position, draw.last_step)
    return position, starts.largest_id
