"""When each turn begins. All nodes and the coordinator work this out alike, so no step has to be agreed on."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from eftdist.parallel.ownership import split
from eftdist.rounds.budget import Ending

FRAGMENTS = 4
SYNC_EVERY = 44  # steps, which is 0.026 bits a parameter a step


def cut_into_fragments(blocks: int, count: int) -> list[slice]:
    """Returns each fragment's blocks. Turn t is that of fragment t modulo their number."""
    return split(slice(0, blocks), min(count, blocks))


class Stretch(NamedTuple):
    """From `turn` on, a round takes `sync_every` steps. The turn before it began after step `step`."""

    turn: int
    step: int
    sync_every: int


@dataclass(frozen=True)
class Schedule:
    fragments: int
    stretches: tuple[Stretch, ...]  # the last two, since no node is further behind than the one before the last
    ending: Ending | None = None  # under --budget

    @classmethod
    def even(cls, fragments: int, sync_every: int) -> "Schedule":
        return cls(fragments, (Stretch(0, 0, sync_every),))

    @property
    def sync_every(self) -> int:
        return self.stretches[-1].sync_every

    @property
    def most_turns_under_way(self) -> int:
        """A node sends one step's turns before it waits for those of the step before."""
        turns_a_step = -(-self.fragments // min(stretch.sync_every for stretch in self.stretches))
        return min(2 * turns_a_step, self.fragments)

    def step_of(self, turn: int) -> int:
        """Returns the step after which nodes send their messages for this turn."""
        begun = [stretch for stretch in self.stretches if stretch.turn <= turn]
        stretch = begun[-1] if begun else self.stretches[0]
        steps_times_fragments = (turn - stretch.turn + 1) * stretch.sync_every
        return stretch.step + -(-steps_times_fragments // self.fragments)

    def turns_begun(self, step: int) -> int:
        """Returns how many turns have begun once this step has been taken."""
        begun = [stretch for stretch in self.stretches if stretch.step <= step]
        stretch = begun[-1] if begun else self.stretches[0]
        return stretch.turn + (step - stretch.step) * self.fragments // stretch.sync_every

    def final_step(self, planned: int) -> int:
        return self.ending.step if self.ending else planned

    def total_turns(self, steps: int) -> int:
        """After a run's last step, every fragment has one more turn."""
        return self.turns_begun(steps) + self.fragments

    def changed(self, turn: int, sync_every: int) -> "Schedule":
        """Returns a schedule whose rounds take `sync_every` steps, from the first step after `turn` has begun."""
        step = self.step_of(turn)
        return replace(self, stretches=(self.stretches[-1], Stretch(self.turns_begun(step), step, sync_every)))
