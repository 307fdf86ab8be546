"""When each turn begins. All nodes and the coordinator work this out alike, so no step has to be agreed on."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from eftdist.parallel.ownership import split
from eftdist.rounds.budget import Ending

FRAGMENTS = 4
# A one-bit message leaves about 60% of a drift unsent. So a run ends with more rounds, each of which halves the rest.
CLOSING_ROUNDS = 10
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
    closing_rounds: int = 1  # a stage that an earlier release began ends with one round, at the usual outer rate
    own_pace: bool = False  # each node takes steps as it likes. A run's steps are then all the nodes' together
    closing_turn: int | None = None  # at their own pace: the first turn after the last step, once that is known

    @classmethod
    def even(cls, fragments: int, sync_every: int) -> "Schedule":
        return cls(fragments, (Stretch(0, 0, sync_every),), closing_rounds=CLOSING_ROUNDS)

    @property
    def sync_every(self) -> int:
        return self.stretches[-1].sync_every

    @property
    def most_turns_under_way(self) -> int:
        """A node sends one step's turns before it waits for those of the step before."""
        turns_a_step = -(-self.fragments // min(stretch.sync_every for stretch in self.stretches))
        return min(2 * turns_a_step, self.fragments)

    def step_of(self, turn: int) -> int:
        """Returns the step after which nodes send their messages for this turn. At their own pace, none is fixed."""
        if self.own_pace:
            return 0
        begun = [stretch for stretch in self.stretches if stretch.turn <= turn]
        stretch = begun[-1] if begun else self.stretches[0]
        steps_times_fragments = (turn - stretch.turn + 1) * stretch.sync_every
        return stretch.step + -(-steps_times_fragments // self.fragments)

    def turns_begun(self, step: int) -> int:
        """Returns how many turns have begun once this step has been taken."""
        if self.own_pace:
            return 0
        begun = [stretch for stretch in self.stretches if stretch.step <= step]
        stretch = begun[-1] if begun else self.stretches[0]
        return stretch.turn + (step - stretch.step) * self.fragments // stretch.sync_every

    def final_step(self, planned: int) -> int:
        return self.ending.step if self.ending else planned

    def closing_from(self, steps: int) -> float:
        """Returns the first turn after a run's last step."""
        if not self.own_pace:
            return self.turns_begun(steps)
        return math.inf if self.closing_turn is None else self.closing_turn

    def takes_plain_mean(self, turn: int, steps: int) -> bool:
        """At the end, no later step could correct an outer step that goes too far."""
        if self.closing_rounds == 1:
            return False
        if self.own_pace:
            return turn >= self.closing_from(steps) - 1
        last_turn_before = self.turns_begun(steps - 1) - 1  # whose answer nodes apply only after the last step
        return last_turn_before < 0 or self.step_of(turn) >= self.step_of(last_turn_before)

    def only_repeats(self, turn: int, steps: int) -> bool:
        """Whether a turn's messages only refine what an earlier closing turn has sent of the same work."""
        return turn >= self.closing_from(steps) + self.fragments

    def total_turns(self, steps: int) -> float:
        return self.closing_from(steps) + self.closing_rounds * self.fragments

    def changed(self, turn: int, sync_every: int) -> "Schedule":
        """Returns a schedule whose rounds take `sync_every` steps, from the first step after `turn` has begun."""
        step = self.step_of(turn)
        return replace(self, stretches=(self.stretches[-1], Stretch(self.turns_begun(step), step, sync_every)))
