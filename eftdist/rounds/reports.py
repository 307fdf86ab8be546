"""What a node says of itself: to the other nodes with each message, to the coordinator, and in its metrics."""

import math
import socket
import time
from typing import Any

import torch
from torch import Tensor

from eftdist.rounds.events import Requests
from eftdist.rounds.link import Link
from eftdist.rounds.messages import Seat, Status
from eftdist.rounds.net import protocol as p
from eftdist.rounds.node import Node
from eftdist.rounds.shares import rows_by_node
from eftdist.rounds.stopwatch import Stopwatch

_LONGEST_SAMPLE = 4096  # characters
_REPORT_SECONDS = 0.25


class Reports:
    def __init__(self, node: Node, link: Link, stopwatch: Stopwatch, tokens: int) -> None:
        self._node, self._link, self._stopwatch = node, link, stopwatch
        self.tokens = tokens  # that the whole run has trained on
        self.tokens_a_row = 0.0  # in the last step
        self._steps = 0  # since this node's last message
        self._losses: list[Tensor] = []  # of those steps
        self._loss = math.nan  # their mean, as of that message
        self._published: dict[str, Any] = {}  # the last line of metrics.jsonl
        self._told_at = -math.inf

    def count_step(self, loss: Tensor | None) -> None:
        self._steps += 1
        if loss is not None:
            self._losses.append(loss)

    def forget_steps(self) -> None:
        self._steps, self._losses = 0, []

    def status(self, requests: Requests, rows_a_step: int, skipped: tuple[int, int]) -> Status:
        """Describes the whole node, on its leader. Reading the losses waits for the device, once a turn."""
        own_loss = torch.stack(self._losses).sum().item() if self._losses else 0.0
        loss, pause, save = self._node.sum(own_loss, *requests)
        if self._losses:
            self._loss = loss / len(self._losses)
        if self._steps:
            self._stopwatch.lap(self._steps, rows_a_step)
        self.forget_steps()
        return Status(self._loss, self._stopwatch.rows_per_second, *skipped, pause=bool(pause), save=bool(save))

    def publish(self, record: dict[str, Any]) -> None:
        self._published = record
        if "val_loss" in record:
            loss = p.NOT_FINITE if record["val_loss"] is None else min(record["val_loss"], p.NOT_FINITE)
            samples = [
                p.Sample(each["prompt"][:_LONGEST_SAMPLE], each["text"][:_LONGEST_SAMPLE])
                for each in record.get("samples", ())
            ]
            self._link.post(p.Validated(record["step"], loss, samples))

    def keep_coordinator_told(self, step: int) -> None:
        if time.monotonic() - self._told_at > _REPORT_SECONDS:
            self.tell_coordinator(step)

    def tell_coordinator(self, step: int) -> None:
        watch, self._told_at = self._stopwatch, time.monotonic()
        report = p.Report(
            step=step,
            tokens=self.tokens,
            loss=self._loss if 0 <= self._loss < p.NOT_FINITE else None,
            tokens_per_s=watch.rows_per_second * self.tokens_a_row,
            step_seconds=watch.step_seconds,
            turn_seconds=max(0.0, watch.turn_seconds),
            waiting=watch.waiting_share,
            waits_for=watch.waits_for,
            speedup=max(0.0, self._published.get("speedup") or 0.0) or None,
            advice=self._published.get("advice"),
            host=socket.gethostname(),
        )
        self._link.post(report)

    def metrics(
        self, roster: list[Seat], others: dict[int, str], statuses: dict[int, Status], batch_size: int
    ) -> dict[str, Any]:
        watch = self._stopwatch
        members: list[dict[str, Any]] = [{"node": node, "state": state} for node, state in others.items()]
        for seat, rows in zip(roster, rows_by_node(roster, batch_size), strict=True):
            member = {"node": seat.node, "state": "training", "rows": rows, "share": seat.share}
            if seat.node in statuses:
                member |= {"loss": statuses[seat.node].loss, "rows_per_s": statuses[seat.node].rows_per_second}
            members.append(member)
        fastest = max([watch.rows_per_second, *(member.get("rows_per_s", 0.0) for member in members)])
        speedup = watch.speedup(batch_size)
        return {
            "nodes": len(roster),
            "members": sorted(members, key=lambda member: member["node"]),
            "speedup": speedup and speedup * watch.rows_per_second / fastest,
            "waiting": watch.waiting_share,
            "waits_for": watch.waits_for,
            "update_share": watch.update_share,
        }
