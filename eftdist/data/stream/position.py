"""Where a run, with all its ancestors, stands in its data: a small value that moves on by arithmetic alone."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Self

import msgspec

from eftdist.data.mixture import rows_by_source
from eftdist.data.stream.windows import WindowStart
from eftdist.errors import BadInput, gist

Count = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[int, msgspec.Meta(gt=0)]


@dataclass(frozen=True)
class Landmark:
    """A window at or before the run's next row. Finding that row means walking on from here, window by window."""

    epoch: Count = 0
    first_row: Count = 0  # counted as `SourcePosition.taken` is
    start: WindowStart = field(default_factory=WindowStart)
    checksum: int | None = None


@dataclass(frozen=True)
class SourcePosition:
    name: str  # without its folder, for messages
    source_id: str
    rows_id: str  # stands for the source, the tokenizer, the row format and the held-out documents
    epoch_rows: Positive  # an estimate, unless the source is one window
    taken: Count = 0  # rows, over all epochs, since the rows last changed their format
    earlier_epochs: float = 0.0  # before that change
    seeds: tuple[tuple[Count, Count], ...] = ()  # windows that begin at or after this row are shuffled by this seed
    landmark: Landmark = field(default_factory=Landmark)
    has_chats: bool = False
    first_landmark: Landmark = field(default_factory=Landmark)  # at row 0, for a run that goes back past `landmark`
    stored_id: str = ""  # by which the run's identity knows a source whose stored tokens are gone
    cuts: tuple[Positive, ...] = ()  # in a token folder without windows: the rows at which the run's own windows end

    @property
    def epochs(self) -> float:
        return self.earlier_epochs + self.taken / self.epoch_rows

    def at(self, taken: int) -> Self:
        landmark = self.landmark if self.landmark.first_row <= taken else self.first_landmark
        return replace(self, taken=taken, landmark=landmark)

    def seed_at(self, first_row: int) -> int:
        return [seed for from_row, seed in self.seeds if from_row <= first_row][-1]


@dataclass(frozen=True)
class DataPosition:
    step: Count
    batch_size: Positive
    seed: Count
    weights: tuple[Positive, ...]  # of the run's own sources, in lowest terms
    dealt: Count  # the rows taken since the mixture last changed
    sources: tuple[SourcePosition, ...]  # the run's own in their order, and then those that only ancestors had

    @property
    def own_sources(self) -> tuple[SourcePosition, ...]:
        return self.sources[: len(self.weights)]

    def taken_at(self, step: int) -> list[int]:
        """Counts each of the run's sources' rows at the end of `step`."""
        before = rows_by_source(self.weights, self.dealt)
        after = rows_by_source(self.weights, self.dealt + (step - self.step) * self.batch_size)
        return [source.taken + new - old for source, old, new in zip(self.own_sources, before, after, strict=True)]

    def at(self, step: int) -> Self:
        moved = [source.at(taken) for source, taken in zip(self.sources, self.taken_at(step), strict=False)]
        dealt = self.dealt + (step - self.step) * self.batch_size
        return replace(self, step=step, dealt=dealt, sources=(*moved, *self.sources[len(moved) :]))

    def has_same_sources(self, other: "DataPosition") -> bool:
        ours, theirs = ([source.source_id for source in each.own_sources] for each in (self, other))
        return ours == theirs and self.weights == other.weights

    def as_json(self) -> dict[str, Any]:
        return msgspec.json.decode(msgspec.json.encode(self))

    def as_bytes(self) -> bytes:
        return msgspec.json.encode(self)

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        try:
            return cls.from_json(msgspec.json.decode(content))
        except msgspec.DecodeError as error:
            raise BadInput(f"the position in the data is damaged: {gist(error)}") from error

    @classmethod
    def from_json(cls, value: Any) -> Self:
        try:
            position = msgspec.convert(value, cls)
            if not 0 < len(position.weights) <= len(position.sources):
                raise ValueError("there are more weights than sources")
            for source in position.sources:
                if source.landmark.first_row > source.taken or not source.seeds or source.seeds[0][0]:
                    raise ValueError("the counts of rows do not add up")
        except (msgspec.ValidationError, ValueError) as error:
            raise BadInput(f"the position in the data is damaged: {gist(error)}") from error
        return position
