"""Decides which of a turn's messages count, so that one faulty node cannot ruin the others' weights."""

import math
import statistics
from collections import Counter, deque
from collections.abc import Collection, Mapping
from typing import NamedTuple

from torch import Tensor

from eftdist.parallel.codec import BLOCK, scale_of
from eftdist.rounds.messages import Message, Status, message_bytes
from eftdist.rounds.schedule import Rotation

WEIGHTS_DIFFER = "its copy of the shared weights differs from the run's"

_ROUNDS_REMEMBERED = 4
_SIZE_LIMIT = 10  # times the usual size
_EARLY_SIZE_LIMIT = 1000  # for a lone node with no history, since messages grow fast while the learning rate warms up
_STUCK_STEPS = 3  # skipped in a row


class Screened(NamedTuple):
    accepted: dict[int, Message]  # by node, in order
    rejected: dict[int, str]  # the reason, by node
    statuses: dict[int, Status]
    checksum: int | None  # of the fragment's shared weights before this turn, if anybody gave one

    def weights(self) -> list[float]:
        """Returns each accepted message's weight in the mean, or none at all where no node has trained."""
        total = sum(message.tokens for message in self.accepted.values())
        return [message.tokens / total for message in self.accepted.values()] if total else []


class Size(NamedTuple):
    scale: float
    tokens: float  # that the node had trained on for this message

    def allowed_after(self, tokens: float) -> float:
        """Returns what this scale could have grown to in a round of that many tokens."""
        return self.scale * max(1.0, tokens / self.tokens) if self.tokens else self.scale


class Screen:
    """A message's size is its largest scale, which shows a fault in one block as well as a fault in all of them."""

    def __init__(
        self, rotation: Rotation, width: int, remembered: dict[int, list[Size]] | None = None, own_pace: bool = False
    ) -> None:
        """`remembered` is what `sizes` returned, by fragment. Nodes at their `own_pace` take unequal numbers of steps
        in a round, so a message may be larger by as much as it has more tokens."""
        self._own_pace = own_pace
        self._rotation, self._width = rotation, width
        self._recent_sizes = {i: deque((remembered or {}).get(i, ()), _ROUNDS_REMEMBERED) for i in rotation.cycle}

    def sizes(self, fragment: int) -> list[Size]:
        return list(self._recent_sizes[fragment])

    def check(
        self,
        turn: int,
        payloads: Mapping[int, Tensor | int],
        checksum: int | None = None,
        most_tokens: float = math.inf,
        repeats: Collection[int] = (),
    ) -> Screened:
        """A number stands for a message of that many bytes, which was not kept. `checksum` is the right one, where the
        caller has the shared weights. Otherwise the commonest is taken. The nodes in `repeats` only refine an earlier
        message, so theirs set no standard for others."""
        messages, rejected = dict[int, Message](), dict[int, str]()
        for node, payload in sorted(payloads.items()):
            try:
                if isinstance(payload, int):
                    raise ValueError(f"the message has {payload:,} bytes, not {message_bytes(self._width):,}")
                messages[node] = Message.parse(payload, turn, self._width)
            except ValueError as error:
                rejected[node] = str(error)
        statuses = {node: message.status for node, message in messages.items()}
        if checksum is None and messages:
            checksum = Counter(message.checksum for message in messages.values()).most_common(1)[0][0]

        someone_trains = any(not status.skipped_in_a_row for status in statuses.values())
        sizes = {}
        for node, message in messages.items():
            size = scale_of(message.signs).abs().max().item()
            if message.checksum != checksum:
                rejected[node] = WEIGHTS_DIFFER
            elif not (math.isfinite(size) and 0 <= message.tokens < math.inf):
                rejected[node] = "it holds a value that is not finite"
            elif message.tokens > most_tokens:
                rejected[node] = f"it claims {message.tokens:.3g} tokens, which is more than a round has"
            elif someone_trains and message.status.skipped_in_a_row >= _STUCK_STEPS:
                rejected[node] = "its gradients are not finite"
            elif node in repeats:  # half of a block's largest magnitude is at most this many times their mean
                sizes[node] = Size(size / (BLOCK / 2), 0.0)
            else:
                sizes[node] = Size(size, message.tokens)
        rejected |= self._too_large(self._recent_sizes[self._rotation.fragment(turn)], sizes)
        accepted = {node: message for node, message in messages.items() if node not in rejected}
        return Screened(accepted, rejected, statuses, checksum)

    def _allowed(self, usual: Size, size: Size) -> float:
        return usual.allowed_after(size.tokens) if self._own_pace else usual.scale

    def _too_large(self, recent: deque[Size], sizes: dict[int, Size]) -> dict[int, str]:
        """Compares each size with this fragment's recent ones and with the other nodes' in this turn. So nodes that
        all grow together pass, as they do when the learning rate rises, and so does a lone node's longer round. What
        is remembered is the middle size, so one node cannot raise the bar for itself."""
        rejected, limit = {}, _SIZE_LIMIT
        for node, size in sizes.items():
            others = [self._allowed(other, size) for each, other in sizes.items() if each != node and other.tokens]
            if others:
                limit = _SIZE_LIMIT
                usual = max([statistics.median_low(others), *(self._allowed(each, size) for each in recent)])
            else:
                limit = _SIZE_LIMIT if len(recent) == _ROUNDS_REMEMBERED else _EARLY_SIZE_LIMIT
                usual = max((each.allowed_after(size.tokens) for each in recent), default=0.0)
            if size.scale > limit * usual > 0:
                rejected[node] = f"it is {size.scale / usual:.2g} times the usual size"
        if accepted := sorted(size for node, size in sizes.items() if node not in rejected and size.tokens):
            recent.append(accepted[(len(accepted) - 1) // 2])
        elif rejected and recent:  # or a lone node whose messages have truly grown would be rejected for ever
            largest = max(recent)
            recent.append(largest._replace(scale=limit * largest.scale))
        return rejected
