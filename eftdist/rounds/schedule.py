"""When each turn begins. All nodes and the coordinator work this out alike, so no step has to be agreed on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

from eftdist.parallel.ownership import length, overlap, split
from eftdist.rounds.budget import Ending

FRAGMENTS = 4
# A one-bit message leaves about 60% of a drift unsent. So a run ends with more rounds, each of which halves the rest.
CLOSING_ROUNDS = 10
SYNC_EVERY = 44  # steps, which is 0.026 bits a parameter a step
HIDDEN_TURNS = 2  # for each of the vocabulary's. Drift costs most in the hidden matrices, but 4 is too many


def cut_into_fragments(blocks: int, fragments: int) -> list[slice]:
    """Returns each fragment's blocks."""
    return split(slice(0, blocks), min(fragments, blocks))


@dataclass(frozen=True)
class Rotation:
    """The order in which fragments take their turns. Turn 0 is the first of a cycle, and cycles repeat."""

    cycle: tuple[int, ...]

    @classmethod
    def of(cls, fragments: int, cycle: Sequence[int] = ()) -> "Rotation":
        """With no `cycle`, each fragment has one turn in it."""
        return cls(tuple(cycle or range(fragments)))

    def fragment(self, turn: int) -> int:
        return self.cycle[turn % len(self.cycle)]

    def first_turn(self, fragment: int, start: int) -> int:
        """Returns the fragment's first turn from `start` on."""
        return next(turn for turn in count(start) if self.fragment(turn) == fragment)

    def turn_before(self, turn: int) -> int:
        """Returns the same fragment's previous turn, which is negative if there was none."""
        return next(earlier for earlier in count(turn - 1, -1) if self.fragment(earlier) == self.fragment(turn))


def cycle_of_turns(fragments: list[slice], vocabulary: list[slice], hidden_turns: int) -> tuple[int, ...]:
    """A fragment that lies mostly in the `vocabulary`'s blocks gets one turn in the cycle, and every other fragment
    gets `hidden_turns`. Both kinds are spread evenly. The cycle is empty where all fragments are alike."""
    rare, frequent = list[int](), list[int]()
    for index, blocks in enumerate(fragments):
        in_vocabulary = sum(length(overlap(blocks, span)) for span in vocabulary)
        (rare if 2 * in_vocabulary > length(blocks) else frequent).append(index)
    if not (rare and frequent and hidden_turns > 1):
        return ()
    turns = []  # each with its place in the cycle, from 0 to 1
    for kind in (frequent * hidden_turns, rare):
        turns += [((place + 0.5) / len(kind), index) for place, index in enumerate(kind)]
    return tuple(index for _, index in sorted(turns))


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
    cycle: tuple[int, ...] = ()  # of the fragments' turns. A round has as many turns as there are fragments anyway

    @classmethod
    def even(cls, fragments: int, sync_every: int, cycle: tuple[int, ...] = ()) -> "Schedule":
        return cls(fragments, (Stretch(0, 0, sync_every),), closing_rounds=CLOSING_ROUNDS, cycle=cycle)

    @property
    def rotation(self) -> Rotation:
        return Rotation.of(self.fragments, self.cycle)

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
        return self.rotation.turn_before(turn) >= self.closing_from(steps)

    @property
    def closing_turns(self) -> int:
        return self.closing_rounds * len(self.rotation.cycle)

    def total_turns(self, steps: int) -> float:
        return self.closing_from(steps) + self.closing_turns

    def changed(self, turn: int, sync_every: int) -> "Schedule":
        """Returns a schedule whose rounds take `sync_every` steps, from the first step after `turn` has begun."""
        step = self.step_of(turn)
        return replace(self, stretches=(self.stretches[-1], Stretch(self.turns_begun(step), step, sync_every)))
