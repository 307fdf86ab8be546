"""What can happen after a step, which the training loop must then act on."""

from typing import NamedTuple


class Requests(NamedTuple):
    """Any rank may ask to pause or to save. As an event, it is what all the ranks now do."""

    pause: bool = False
    save: bool = False


class NewWeights(NamedTuple):
    """This node has caught up with a run that went on without it."""

    step: int
    tokens: int  # that the run has trained on
    data_place: bytes | None = None  # as another node reported it, at that step or a little before


class Wait(NamedTuple):
    """Nothing has arrived for a moment. The loop may stop here, and this node then leaves the run."""

    reason: str | None  # in words that follow "waiting for". None while the run goes on, and only an answer is late
    may_leave: bool  # at once. Otherwise the nodes pause together, and a request to pause is already on its way


class LastChance(NamedTuple):
    """This node's own weights are about to be given up, so what has not been saved must be saved now."""

    other_history: bool = False  # the run will never hold these steps, so the checkpoint must also be kept for good


class Untrained(NamedTuple):
    """These tokens were counted, but their rows belonged to a node that had already gone."""

    tokens: int


class StageOver(NamedTuple):
    """The project's owner has begun the next stage."""


Event = Requests | NewWeights | Wait | LastChance | Untrained | StageOver
