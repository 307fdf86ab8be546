"""The link between nodes that are ranks of one torch.distributed world."""

import torch
from torch import Tensor

from eftdist.parallel.groups import Group
from eftdist.parallel.transport import Transfer
from eftdist.rounds.arithmetic import outer_lr_for
from eftdist.rounds.link import Link
from eftdist.rounds.messages import Decision, Delivery, as_tensor, message_bytes
from eftdist.rounds.schedule import Rotation, Schedule
from eftdist.rounds.screening import WEIGHTS_DIFFER, Screen


class SharedWeightsDiffer(RuntimeError):
    pass


class GlooLink(Link):
    """Each node sends its message to every other. All then hold the same bytes, and come to the same decision."""

    def __init__(
        self, group: Group, leaders: list[int], rotation: Rotation, width: int, lr: float | None, beta: float
    ) -> None:
        """`leaders` is each node's first rank, and `width` is the number of blocks in every message. With no `lr`,
        the outer learning rate follows the messages that count."""
        self._group, self._leaders, self._size = group, leaders, message_bytes(width)
        self._screen, self._lr, self._beta = Screen(rotation, width), lr, beta
        self._open: dict[int, tuple[Transfer, dict[int, Tensor]]] = {}  # by turn
        self._plain_turns = self._repeating_turns = range(0)

    def close_rounds(self, schedule: Schedule, last_step: int) -> None:
        end = int(schedule.total_turns(last_step))
        turns = range(max(0, end - schedule.closing_turns - schedule.fragments), end)
        self._plain_turns = range(next((x for x in turns if schedule.takes_plain_mean(x, last_step)), end), end)
        self._repeating_turns = range(next((x for x in turns if schedule.only_repeats(x, last_step)), end), end)

    def _expect(self, turn: int) -> None:
        if turn not in self._open:
            inbox = {rank: torch.empty(self._size, dtype=torch.uint8) for rank in self._leaders}
            self._open[turn] = (Transfer(self._group, inbox), inbox)

    def send(self, turn: int, payload: bytes, steps: int = 0) -> None:
        self._expect(turn)
        transfer, inbox = self._open[turn]
        inbox[self._group.rank] = as_tensor(payload)
        transfer.send(dict.fromkeys(inbox, inbox[self._group.rank]))
        if (
            turn + 1 != self._plain_turns.stop
        ):  # gloo sends only to a rank that has posted its receive, so post it a turn early
            self._expect(turn + 1)

    def receive(self, turn: int) -> Delivery:
        transfer, inbox = self._open.pop(turn)
        transfer.wait()
        payloads = {node: inbox[rank] for node, rank in enumerate(self._leaders)}
        screened = self._screen.check(turn, payloads, repeats=payloads if turn in self._repeating_turns else ())
        if odd := [str(node) for node, why in screened.rejected.items() if why == WEIGHTS_DIFFER]:
            others = ", ".join(str(node) for node in range(len(self._leaders)) if str(node) not in odd)
            raise SharedWeightsDiffer(f"the shared weights of node {', '.join(odd)} differ from those of node {others}")
        weights = screened.weights()
        parts = {node: bytearray(message.signs.numpy()) for node, message in screened.accepted.items() if weights}
        lr, beta = self._lr or outer_lr_for(weights), self._beta
        if turn in self._plain_turns:
            lr, beta = 1.0, 0.0
        decision = Decision(turn, list(parts), screened.rejected, screened.statuses, weights, lr, beta)
        return Delivery(decision, list(parts.values()), parts.get(self._leaders.index(self._group.rank)))
