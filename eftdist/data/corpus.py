"""A run's data: its sources, its validation rows, and where the run starts in each source."""

from bisect import bisect_right
from dataclasses import dataclass, replace

import numpy as np

from eftdist.data import upgrade
from eftdist.data.coverage import check_validation
from eftdist.data.opening import OpenSource, OpenSources, open_sources
from eftdist.data.request import DataRequest
from eftdist.data.rows import RowBatch
from eftdist.data.start import Draw, find_start
from eftdist.data.stream.position import DataPosition
from eftdist.data.stream.row_stream import RowStream
from eftdist.data.stream.windows import WindowSource
from eftdist.data.token_folder import CutFolder, TokenFolder
from eftdist.data.tokenizer import Tokenizer
from eftdist.data.validation import ValidationSet
from eftdist.errors import BadInput
from eftdist.reporter import Reporter


def validation_sets(opened: OpenSources, weights: tuple[int, ...]) -> list[tuple[ValidationSet, float]]:
    """Gives each set with its share of `val_loss`. The sets of --val-data count alike, and sources by their weights."""
    if opened.val_data:
        return [(each, 1 / len(opened.val_data)) for each in opened.val_data]
    pairs = zip(opened.sources, weights, strict=True)
    return [(source.validation, weight / sum(weights)) for source, weight in pairs if source.validation]


@dataclass(frozen=True)
class Corpus:
    opened: OpenSources
    tokenizer: Tokenizer
    position: DataPosition  # at the run's start, or at its newest checkpoint
    largest_id: int  # among the validation rows and the first training rows

    @property
    def sources(self) -> list[OpenSource]:
        return self.opened.sources

    @property
    def validation(self) -> list[tuple[ValidationSet, float]]:
        return validation_sets(self.opened, self.position.weights)

    @property
    def has_chats(self) -> bool:
        return any(source.has_chats for source in self.position.own_sources)

    def epochs(self, step: int) -> dict[str, float]:
        """Says how often the run and its ancestors will have gone through each source after `step`."""
        pairs = zip(self.sources, self.position.at(step).own_sources, strict=True)
        return {source.name: known.epochs for source, known in pairs}

    def first_repeating_step(self, name: str, last_step: int) -> int:
        return bisect_right(range(last_step), 1.0, self.position.step + 1, key=lambda step: self.epochs(step)[name])

    def most_rows(self) -> list[int | None]:
        """Gives, for each prepared folder that holds only part of its source, the most rows that a run can take."""
        folders = [each.tokens if isinstance(each.tokens, TokenFolder) else None for each in self.sources]
        return [x.train_rows if x and not x.manifest.train.is_complete else None for x in folders]

    def typical_rows(self, count: int) -> RowBatch:
        """Gives rows like a step's, for timing. They are validation rows, which are at hand wherever the run stands."""
        rows = max(self.validation, key=lambda pair: pair[1])[0].rows
        return rows.take(np.arange(count) % rows.count)

    def stream(self) -> RowStream:
        windows: list[WindowSource] = []
        unscored = []
        for source, known in zip(self.sources, self.position.own_sources, strict=True):
            if isinstance(source.tokens, TokenFolder) and known.cuts:
                windows.append(CutFolder(source.tokens, known.cuts, source.name))
            else:
                windows.append(source.tokens)
            # A source's rows never depend on what it is mixed with, so the loss leaves out what the rows cannot.
            others = [each for each, _ in self.validation if each is not source.validation]
            unscored.append([each.rows for each in others if not each.info.is_trained_on])
        return RowStream(windows, self.position, unscored)


def _tokenizer(sources: list[OpenSource], position: DataPosition) -> Tokenizer:
    """Gives the first source's tokenizer, with the template that the chats were tokenized with."""
    chats = [source for source, known in zip(sources, position.own_sources, strict=True) if known.has_chats]
    for other in chats[1:]:
        if other.tokenizer.chat_template != chats[0].tokenizer.chat_template:
            raise BadInput(f"cannot mix {chats[0].name} and {other.name}: they have different chat templates")
    return replace(sources[0].tokenizer, settings=(chats or sources)[0].tokenizer.settings)


def open_corpus(
    request: DataRequest,
    draw: Draw,
    reporter: Reporter,
    own: DataPosition | None = None,
    parent: DataPosition | None = None,
) -> Corpus:
    """`own` is any position that this run has had, and `parent` is the position that a branch goes on from. At most
    one window of each source is made here, however long the run is."""
    stored = {}
    if own:
        stored = upgrade.stored_tokens(request, own)
    elif parent:
        stored = upgrade.inherited_tokens(request, parent, draw.rows_after(parent.step))
    opened = open_sources(request, reporter, stored)
    validation = [each for each, _ in validation_sets(opened, draw.weights)]
    for each in validation:
        check_validation(each, request, reporter)
    position, largest_id = find_start(opened.sources, request, draw, reporter, own, parent)
    largest_id = max(largest_id, *(each.rows.largest_id() for each in validation))
    return Corpus(opened, _tokenizer(opened.sources, position), position, largest_id)
