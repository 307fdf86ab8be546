"""Follows what happens after a step. It says what a long wait is for, and ends one that should not go on."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from eftdist.launcher.rank import Rank
from eftdist.rounds.events import Event, LastChance, NewWeights, Requests, StageOver, Untrained, Wait

NOTICE_SECONDS, REMIND_SECONDS = 3, 30  # of a wait, before it is mentioned, and mentioned again


@dataclass
class StepOutcome:
    pause: bool = False
    save: bool = False
    new_weights: NewWeights | None = None
    is_cut_short: bool = False  # this node has stopped waiting for the others, so it must leave
    gave_up: str | None = None  # why, unless it was asked to pause
    is_stage_over: bool = False
    untrained: int = 0  # tokens that were counted, and that no node trained on


def follow(
    events: Iterator[Event],
    rank: Rank,
    timeout: float,
    save: Callable[[bool], None],
    note_wait: Callable[[str | None], None],
) -> StepOutcome:
    """`save` is called where work could otherwise be lost, with whether the checkpoint must be kept for good.
    `note_wait` is called with the reason for a long wait, and with None once that wait is over."""
    outcome, since, remind_after = StepOutcome(), None, NOTICE_SECONDS
    for event in events:
        if not (isinstance(event, Wait) and event.reason):
            if remind_after > NOTICE_SECONDS:
                note_wait(None)
            since, remind_after = None, NOTICE_SECONDS
        match event:
            case Requests():
                outcome.pause, outcome.save = outcome.pause or event.pause, outcome.save or event.save
            case Untrained(tokens):
                outcome.untrained += tokens
            case LastChance(other_history):
                save(other_history)
            case StageOver():
                outcome.pause = outcome.is_cut_short = outcome.is_stage_over = True
                break
            case NewWeights():
                outcome.new_weights = event
            case Wait(reason, may_leave):
                since = since or time.monotonic()
                waited = time.monotonic() - since
                leaves = rank.wants_pause() and (may_leave or waited > NOTICE_SECONDS)
                # Every rank must come to the same answers.
                leaves, gives_up, reminds = map(bool, rank.world.sum(leaves, waited > timeout, waited > remind_after))
                if leaves or gives_up:
                    outcome.pause = outcome.is_cut_short = True
                    outcome.gave_up = f"gave up waiting for {reason}. --join-timeout waits longer" if gives_up else None
                    break
                if reminds:
                    rank.reporter.note(f"Waiting for {reason}.")
                    note_wait(reason)
                    save(False)
                    remind_after += REMIND_SECONDS
    if remind_after > NOTICE_SECONDS:
        note_wait(None)
    return outcome
