"""Nodes that send full-size messages without a model, so that two cores can load a link or a coordinator.

They run the product's outer loop and connection. Their signs are random and their scales are zero, so the shared
weights stay zero and a stand-in need not keep them; the coordinator does all its usual work.
"""

import secrets
import threading
import time
from typing import Any, cast

import torch
from torch import Tensor

from eftdist.data.tokenizer import T5_SIZE
from eftdist.models.shapes import padded_vocabulary
from eftdist.models.spec import model_spec
from eftdist.parallel.codec import MESSAGE_BYTES, SIGN_BYTES
from eftdist.parallel.groups import Group, Meter
from eftdist.parallel.ownership import blocks_in
from eftdist.rounds.coordinator_link import CoordinatorLink
from eftdist.rounds.link import SharedRows
from eftdist.rounds.messages import Decision, Delivery, Status
from eftdist.rounds.net import protocol as p
from eftdist.rounds.net.invite import Invite
from eftdist.rounds.node import Node
from eftdist.rounds.state import OuterState
from eftdist.rounds.turns import Turns


def describe(model: str, fragments: int, outer_beta: float) -> p.Run:
    """Returns a run whose tensors have this model's sizes, and start from zero."""
    parameters, blocks = [], 0
    for name, param in model_spec(model, padded_vocabulary(T5_SIZE), 256)._skeleton.named_parameters():
        parameters.append(p.Parameter(name, [1, *param.shape], blocks))  # as matrices, which are drawn with a std of 0
        blocks += blocks_in(param.numel())
    return p.Run(
        parameters=parameters,
        blocks=blocks,
        precision="bf16",
        first_weights=p.FirstWeights([0] * fragments, seed=0),
        steps=10**6,
        batch_size=64,
        seq_len=256,
        fragments=fragments,
        outer_lr=1.0,
        outer_beta=outer_beta,
    )


class _NoWeights:
    def __init__(self, blocks: int) -> None:
        self.blocks, self.whole, self._signs = blocks, slice(0, blocks), torch.empty(0)

    def encode(self, fragment: slice, width: int, by_halving: bool) -> tuple[Tensor, int]:
        if not len(self._signs):
            self._signs = torch.zeros(width, MESSAGE_BYTES, dtype=torch.uint8)
            self._signs[:, :SIGN_BYTES].random_()
        return self._signs, 0

    def step(self, *arguments: Any) -> None:
        pass

    def reset_local(self, span: slice) -> None:
        pass


class _TimedLink(CoordinatorLink):
    def __init__(self, invite: Invite, hello: p.Hello) -> None:
        self.pulses: list[float] = []  # when each heartbeat was answered
        super().__init__(invite, hello, {})

    def _handle(self, message: Any) -> None:
        self.pulses += [time.monotonic()] * isinstance(message, p.Pulse)
        super()._handle(message)


class StandIn(threading.Thread):
    """It takes a turn after each step, and sleeps for `step_seconds` in place of computing one."""

    def __init__(self, invite: Invite, run: p.Run, node: int, nodes: int, step_seconds: float, *, joins: bool) -> None:
        super().__init__(daemon=True)
        fragments, alone = run.fragments, Node(Group(None, torch.device("cpu"), Meter()), [0])
        self.loop = Turns(cast(OuterState, _NoWeights(run.blocks)), alone, node, fragments, sync_every=fragments)
        position = None if joins else p.TurnPosition(0, 0, self.loop.schedule)
        hello = p.Hello(secrets.token_hex(8), node, 1, None, run, p.Terms(nodes, 1, 60.0), position)
        self.link = _TimedLink(invite, hello)
        self.step_seconds, self.has_rows, self.stops = step_seconds, False, False
        self.turns: list[float] = []  # when each was applied

    def _on_decision(self, decision: Decision) -> None:
        if decision.rejected:
            raise SystemExit(f"a stand-in's message was dropped: {decision.rejected}")
        self.turns.append(time.monotonic())
        self.link.post(p.Needs(self.loop.turn))

    def _catch_up(self, event: object) -> None:
        match event:
            case p.CatchUp():
                self.link.post(p.Holdings([None] * len(self.loop.fragments)))
            case p.Download(turn):
                self.loop.skip_to(turn, "")
            case Delivery():
                self.loop.apply(event)
                self.link.post(p.Needs(self.loop.turn))
            case SharedRows(fragment, checksum=int()) if fragment == len(self.loop.fragments) - 1:
                self.link.post(p.Needs(self.loop.turn))
            case p.TakeRows(turn, step):
                self.loop.move_to(step or 0, turn)
                self.has_rows = True
            case p.Refused(why):
                raise SystemExit(why)

    def run(self) -> None:
        while not self.has_rows and not self.stops:
            self._catch_up(self.link.receive(0))
        while not self.stops:
            while (event := self.loop.sync(self.link, Status)) and not self.stops:
                if isinstance(event, Decision):
                    self._on_decision(event)
            time.sleep(self.step_seconds)
            self.loop.count_step(1)
        self.link.close()
