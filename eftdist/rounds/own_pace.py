"""Turns for a node that trains at its own pace. It sends a message when it is ready, and never waits for an answer."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from eftdist.rounds.link import Link
from eftdist.rounds.messages import Decision, Delivery, Status
from eftdist.rounds.node import Node
from eftdist.rounds.state import OuterState
from eftdist.rounds.turns import Turns

_TRAINING_A_TURN = 20  # a node trains at least this many times as long as making a message and applying its answer take
_MOST_ROUNDS_ALONE = 10  # that a node trains on while its project stands still


class OwnPaceTurns(Turns):
    """`steps` is the project's count as of the last answer, plus this node's own steps since. One message is under way
    at a time. Slower nodes send after fewer steps, so that all messages of a turn are ready at about the same time."""

    def __init__(self, state: OuterState, node: Node, fragments: int, sync_every: int, last_step: int) -> None:
        super().__init__(state, node, 0, fragments, sync_every)
        self.schedule = replace(self.schedule, own_pace=True)
        self._last_step = last_step
        self._unsent_steps = 0
        self._share_of_top_speed = 1.0
        self._turn_seconds = deque([0.0] * fragments, maxlen=2 * fragments)  # zeros, since the first turns compile
        self._send_seconds = self._ready_at = 0.0
        self._leaves_at = self._closing_from = math.inf  # turns

    @property
    def is_finished(self) -> bool:
        return self.turn >= self.schedule.total_turns(self._last_step)

    def hand_in(self) -> None:
        """The node takes no more steps, though the project goes on. `sync` then sends all that it still holds."""
        self._leaves_at = self.next_to_send + self.schedule.closing_turns

    def count_step(self, tokens: float) -> None:
        super().count_step(tokens)
        self.steps, self._unsent_steps = min(self.steps, self._last_step), self._unsent_steps + 1

    def move_to(self, steps: int, turn: int) -> None:
        super().move_to(steps, turn)
        self._unsent_steps = 0

    def _is_ready(self) -> bool:
        steps = self._share_of_top_speed * self.schedule.sync_every / len(self.fragments)
        return self._unsent_steps >= max(1, round(steps)) and time.monotonic() >= self._ready_at

    def sync(self, link: Link, status: Callable[[], Status], *, final: bool = False) -> object | None:
        if self.is_finished or self.turn >= self._leaves_at:
            self.reset_to_shared()
            return None
        is_closing = final or self._leaves_at < math.inf
        has_gone_far = self._unsent_steps >= _MOST_ROUNDS_ALONE * self.schedule.sync_every
        must_look = link.has_news() or bool(link.waiting_for and has_gone_far)
        is_ready, must_look = self.node.broadcast_object((self._is_ready(), must_look))
        if not self._under_way and (is_ready or is_closing):
            turn, began = self.next_to_send, time.monotonic()
            self._closing_from = min(turn, self._closing_from) if is_closing else math.inf
            link.send(turn, self.begin_turn(status(), self._closing_from), self._unsent_steps)
            self._unsent_steps, self._send_seconds = 0, time.monotonic() - began
            self._ready_at = began + _TRAINING_A_TURN * statistics.median_low(self._turn_seconds)
        if not (must_look or is_closing):
            return None
        received = self.receive(link)
        return self.apply(received) if isinstance(received, Delivery) else received

    def apply(self, delivery: Delivery) -> Decision:
        began = time.monotonic()
        decision = super().apply(delivery)
        self._turn_seconds.append(self._send_seconds + time.monotonic() - began)
        self.steps = min(decision.step + self._unsent_steps, self._last_step)
        speeds = {node: status.rows_per_second for node, status in decision.statuses.items()}
        if speeds.get(self.index):
            self._share_of_top_speed = speeds[self.index] / max(speeds.values())
        return decision
