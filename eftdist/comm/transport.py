"""Moves tensors between ranks, and counts the bytes and the waiting.

Everything large goes point to point. gloo's own collectives either send twice the bytes or leave a slow link idle
for much of the time; and on NCCL a batch of sends and receives is what an all-to-all is anyway.
"""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Wire:
    """One rank's end of the default process group; without one, a world of one.

    With `ranks_per_node` above 1 the ranks form a grid: `neighbours` share this rank's node, and `peers` have its
    place on every node. Otherwise all ranks are peers.
    """

    def __init__(self, device: torch.device, ranks_per_node: int = 1) -> None:
        self.device = device
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        if ranks_per_node < 1 or self.size % ranks_per_node:
            raise ValueError(f"ranks_per_node must divide the {self.size} ranks, and {ranks_per_node} does not")
        self.node, self.place = divmod(self.rank, ranks_per_node)
        self.peers = list(range(self.place, self.size, ranks_per_node))
        self.neighbours = list(range(self.rank - self.place, self.rank - self.place + ranks_per_node))
        self.nccl = self.size > 1 and device.type == "cuda" and "nccl" in dist.get_backend()
        self.bytes_sent = 0
        self._waited = 0.0
        self._stalls: deque[tuple[Any, Any]] = deque()  # pairs of CUDA events that the device has yet to pass

    def sum(self, x: Tensor) -> Tensor:
        """A small all-reduce, in place."""
        if self.size > 1:
            with self.waiting():
                dist.all_reduce(x)
        return x

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Times a wait. Under NCCL it is the device that waits, while the host runs on."""
        if not self.nccl:
            start = time.perf_counter()
            yield
            self._waited += time.perf_counter() - start
            return
        before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        before.record()
        yield
        after.record()
        self._stalls.append((before, after))
        self.seconds_waited()

    def seconds_waited(self) -> float:
        while self._stalls and self._stalls[0][1].query():
            before, after = self._stalls.popleft()
            self._waited += before.elapsed_time(after) / 1e3
        return self._waited


class Transfer:
    """Receives into `incoming` (by rank) while it sends. Open it early, then `send`, then `wait`.

    A gloo rank sends only once it has heard that the receiver is ready, and that word queues behind whatever else is
    on the link. So receives are posted on opening. NCCL needs both directions in one batch, and gets them at `send`.
    """

    def __init__(self, wire: Wire, incoming: dict[int, Tensor]) -> None:
        self._wire = wire
        self._incoming = self._remote(incoming)
        self._landing = self._incoming
        self._works: list[Any] = []
        if not wire.nccl:  # gloo reads and writes host memory only
            self._landing = {
                rank: torch.empty_like(x, device="cpu") if x.is_cuda else x for rank, x in self._incoming.items()
            }
            self._works = [dist.irecv(x, rank) for rank, x in self._landing.items()]

    def _remote(self, tensors: dict[int, Tensor]) -> dict[int, Tensor]:
        # Starting from the next rank up spreads the first messages over all receivers.
        order = sorted(tensors, key=lambda rank: (rank - self._wire.rank) % self._wire.size)
        return {rank: tensors[rank] for rank in order if rank != self._wire.rank and tensors[rank].numel()}

    def send(self, outgoing: dict[int, Tensor]) -> "Transfer":
        outgoing = self._remote(outgoing)
        self._wire.bytes_sent += sum(x.nbytes for x in outgoing.values())
        if not self._wire.nccl:
            self._works += [dist.isend(x.cpu(), rank) for rank, x in outgoing.items()]
        elif outgoing or self._incoming:
            batch = [dist.P2POp(dist.irecv, x, rank) for rank, x in self._incoming.items()]
            batch += [dist.P2POp(dist.isend, x, rank) for rank, x in outgoing.items()]
            self._works = dist.batch_isend_irecv(batch)
        return self

    def wait(self) -> None:
        if not self._works:
            return
        with self._wire.waiting():
            for work in self._works:
                work.wait()
        self._works = []
        for rank, landed in self._landing.items():
            if landed is not self._incoming[rank]:
                self._incoming[rank].copy_(landed)


def expect_parts(wire: Wire, buffer: Tensor, parts: dict[int, slice]) -> Transfer:
    """Opens an all-gather: each rank's part of `buffer` will come from that rank."""
    return Transfer(wire, {rank: buffer[part] for rank, part in parts.items()})


def send_own_part(transfer: Transfer, wire: Wire, buffer: Tensor, parts: dict[int, slice]) -> Transfer:
    return transfer.send(dict.fromkeys(parts, buffer[parts[wire.rank]]))


def gather_parts(wire: Wire, buffer: Tensor, parts: dict[int, slice]) -> None:
    if len(parts) > 1:
        send_own_part(expect_parts(wire, buffer, parts), wire, buffer, parts).wait()


class Reduction:
    """A reduce-scatter under way: `wait` leaves the ranks' sum, taken in float32, in this rank's part of `buffer`."""

    def __init__(self, wire: Wire, buffer: Tensor, parts: dict[int, slice]) -> None:
        self._own = buffer[parts[wire.rank]]
        self._terms = {rank: self._own if rank == wire.rank else torch.empty_like(self._own) for rank in parts}
        self._transfer = Transfer(wire, self._terms).send({rank: buffer[part] for rank, part in parts.items()})

    def wait(self) -> None:
        self._transfer.wait()
        first, *rest = self._terms.values()
        if rest:
            total = first.float()
            for term in rest:
                total += term
            self._own.copy_(total)
