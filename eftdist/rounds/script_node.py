"""A user's own training loop as a node of a project. It takes its turns through the same `Rounds` as `pretrain`."""

import contextlib
import hashlib
import logging
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec
from torch import Tensor

from eftdist.errors import BadInput, Failure
from eftdist.parallel.groups import Meter
from eftdist.reporter import Reporter
from eftdist.rounds import buffers, script_model
from eftdist.rounds.coordinator_link import CoordinatorLink
from eftdist.rounds.events import Event, NewWeights, Requests, Wait
from eftdist.rounds.link import Link
from eftdist.rounds.net import protocol as p
from eftdist.rounds.net import visitor
from eftdist.rounds.net.invite import Invite
from eftdist.rounds.node import Node
from eftdist.rounds.own_pace import OwnPaceTurns
from eftdist.rounds.rounds import Refusal, Rounds, Rules
from eftdist.rounds.schedule import FRAGMENTS
from eftdist.rounds.state import OuterState
from eftdist.storage import digest

Answer = TypeVar("Answer")

SYNC_EVERY = 8  # of the fastest node's steps, at least. A slow link makes rounds longer by itself
_MOST_RANKS = 1024  # of all nodes together
_NOTICE_SECONDS, _REMIND_SECONDS = 3, 30  # of a wait
_BUFFERS_EVERY = 60  # seconds
_log = logging.getLogger("eftdist")


class _Log(Reporter):
    def note(self, text: str) -> None:
        _log.info(text)

    def warn(self, text: str) -> None:
        _log.warning(text)


class _Inner:
    """What `Rounds` needs of the user's optimizer."""

    def __init__(self, reset: Callable[[], None]) -> None:
        self.update_timer, self.reset_optimizer = Meter(), reset

    def skipped(self) -> tuple[int, int]:
        return 0, 0


class _Reminder:
    def __init__(self) -> None:
        self._next = time.monotonic() + _NOTICE_SECONDS

    def wait(self, reason: str) -> None:
        if time.monotonic() > self._next:
            _log.warning(f"Waiting for {reason}.")
            self._next = time.monotonic() + _REMIND_SECONDS


class ScriptNode:
    """Every rank of the node makes the same calls. Errors are `Failure`s."""

    def __init__(
        self, invite: Invite, state: OuterState, node: Node, own_buffers: Callable[[], Mapping[str, Tensor]]
    ) -> None:
        self._invite, self._state, self._node, self._buffers = invite, state, node, own_buffers
        self._link, self._has_left, self._buffers_due = Link(), False, 0.0
        self._has_trained = self._has_sent_last_buffers = False

    def _on_leader(self, ask: Callable[[], Answer]) -> Answer:
        """Asks the coordinator until it answers, and gives every rank the answer."""
        answer: Answer | Failure | None = None
        reminder = _Reminder()
        while self._node.leads:
            try:
                answer = ask()
            except visitor.NotYet as error:
                reminder.wait(f"the coordinator ({error})")
                time.sleep(0.2)
                continue
            except Failure as error:
                answer = error
            break
        answer = self._node.broadcast_object(answer)
        if isinstance(answer, Failure):
            raise answer
        return answer

    def _last_step(self, steps: int | None) -> int:
        """The first node sets the project's length."""

        def ask() -> int:
            status = visitor.status(self._invite)
            if status["state"] == "empty" and not steps:
                raise visitor.NotYet("no node has begun the project, and only a node that gives `steps` can")
            return status.get("steps") or steps or 0

        last_step = self._on_leader(ask)
        if steps and steps != last_step and self._node.leads:
            _log.warning(f"The project takes {last_step:,} steps, so this node's {steps:,} do not apply.")
        return last_step

    def join(
        self,
        named: Mapping[str, Tensor],
        trained: Sequence[Tensor],
        steps: int | None,
        outer: tuple[int | None, float | None, float],
        reset_optimizer: Callable[[], None],
    ) -> bool:
        """`outer` is `sync_every`, the outer rate and the outer momentum. Returns whether the weights were replaced."""
        sync_every, outer_lr, outer_beta = outer
        self.last_step = self._last_step(steps)
        self.turns = turns = OwnPaceTurns(self._state, self._node, FRAGMENTS, sync_every or SYNC_EVERY, self.last_step)
        facts = script_model.facts_of(named, trained)
        recipe = msgspec.msgpack.encode(facts)
        run = p.Run(
            parameters=script_model.trained_parameters(facts),
            blocks=self._state.blocks,
            weights_id=digest(turns.checksums()),
            own_pace=True,
            steps=self.last_step,
            batch_size=_MOST_RANKS,
            seq_len=1,
            fragments=FRAGMENTS,
            outer_lr=outer_lr,
            outer_beta=outer_beta,
            recipe=recipe,
            must_match={"model": hashlib.sha256(recipe).hexdigest(), "outer_beta": outer_beta, "steps": self.last_step},
        )
        if self._node.leads:
            position = p.TurnPosition(0, 0, turns.schedule)
            hello = p.Hello(secrets.token_hex(8), None, len(self._node.ranks), 1.0, run, None, position)
            self._link = CoordinatorLink(self._invite, hello, {})
        rules = Rules(self.last_step, _MOST_RANKS, Requests(pause=True, save=True), 1, Path(tempfile.gettempdir()))
        self._rounds = Rounds(
            turns, self._link, _Inner(reset_optimizer), rules, _Log() if self._node.leads else Reporter(), 0
        )
        try:
            has_new_weights = self._follow(self._rounds.join(has_weights=True, known_nodes=[]))
        except Refusal as refusal:
            raise BadInput(_explain(run, refusal)) from None
        if has_new_weights:
            self._take_buffers()
        if turns.steps == self.last_step:
            self.finish()
        return has_new_weights

    def _follow(self, events: Iterator[Event]) -> bool:
        """Returns whether the node has taken the project's weights in place of its own."""
        has_new_weights, reminder = False, _Reminder()
        try:
            for event in events:
                if self.turns.steps == self.last_step:
                    self._send_last_buffers()
                has_new_weights = has_new_weights or isinstance(event, NewWeights)
                if isinstance(event, Wait) and event.reason:
                    reminder.wait(event.reason)
                else:
                    reminder = _Reminder()
        except Failure:
            self._link.close()
            raise
        return has_new_weights

    def _send_buffers(self) -> None:
        content = buffers.packed(self._buffers())
        with tempfile.NamedTemporaryFile() as file:
            file.write(content)
            file.flush()
            name = hashlib.sha256(content).hexdigest()
            visitor.upload_file(self._invite, Path(file.name), name)
        visitor.ask(self._invite, p.Buffers(self.turns.index, self.turns.steps, name))

    def _send_last_buffers(self) -> None:
        """They are there before the closing rounds end, since those need this node's messages."""
        if self._buffers() and not self._has_sent_last_buffers and self._has_trained:
            self._has_sent_last_buffers = True
            self._on_leader(self._send_buffers)

    def _take_buffers(self) -> None:
        if self._buffers():
            files = self._on_leader(lambda: visitor.describe(self._invite).files)
            buffers.assign(self._buffers(), buffers.in_project(files))

    @property
    def done(self) -> bool:
        return self._has_left

    @property
    def bytes_sent(self) -> int:
        return self._link.bytes_sent

    def after_step(self, loss: Tensor | None, tokens: float) -> None:
        if self._has_left:
            self.finish()
            return
        self._has_trained = True
        self._follow(self._rounds.after_own_step(None if loss is None else loss / len(self._node.ranks), tokens))
        if self.turns.is_finished:
            self.finish()
        elif self._node.leads and time.monotonic() > self._buffers_due and self.turns.turn and self._buffers():
            self._buffers_due = time.monotonic() + _BUFFERS_EVERY
            with contextlib.suppress(visitor.NotYet):  # they only serve newcomers and `fetch`
                self._send_buffers()

    def finish(self) -> None:
        """Hands in all of this node's work and leaves. The model then holds the project's weights and buffers."""
        if not self._has_left:
            if self.turns.steps < self.last_step:
                self.turns.hand_in()
                self._send_last_buffers()
            self._follow(self._rounds.take_turns())
            self._follow(self._rounds.finish())
            self._take_buffers()
            self._final_buffers = {name: buffer.clone() for name, buffer in self._buffers().items()}
            self._rounds.close()
            self._has_left = True
        self.turns.reset_to_shared()
        buffers.assign(self._buffers(), self._final_buffers)


def _explain(run: p.Run, refusal: Refusal) -> str:
    theirs = refusal.run
    if not theirs:
        return str(refusal)
    if theirs.recipe != run.recipe:
        found = script_model.difference(script_model.facts_in(run), script_model.facts_in(theirs))
        return f"this node's model differs from the project's: {found}"
    name = next(name for name, value in theirs.must_match.items() if run.must_match[name] != value)
    return f"`{name}` is {run.must_match[name]} here, and {theirs.must_match[name]} in the project"
