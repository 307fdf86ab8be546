"""The peers of `second_box` that take local steps: DiLoCo and SparseLoCo, which wait for each round as published.

They train the same model on the same rows, with our own inner optimizers and forward pass.
"""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional as F

from benchmarks.common import Values
from benchmarks.links.boxes import move_in
from eftdist.comm.codec import PACKED_BYTES
from eftdist.config.schedule import learning_rate
from eftdist.engines.plan import Plan
from eftdist.engines.sharded import ShardedEngine
from eftdist.engines.split import Split
from eftdist.outer.schedule import SYNC_EVERY
from eftdist.reporter import Reporter
from eftdist.train.batches import Batcher, summed_loss
from eftdist.train.job import Job

OUR_BITS = 8 * PACKED_BYTES / SYNC_EVERY  # a parameter and step


def swap(x: Tensor) -> list[Tensor]:
    """Both nodes' tensors, in order."""
    rank, other = dist.get_rank(), torch.empty_like(x)
    for work in [dist.irecv(other, 1 - rank), dist.isend(x, 1 - rank)]:
        assert work
        work.wait()
    return [other, x] if rank else [x, other]


class DiLoCo:
    """Douillard et al. (2023): Nesterov's momentum on the mean of the nodes' whole moves, which travel in bf16."""

    every = round(16 / OUR_BITS)

    def __init__(self, outer_lr: float, outer_beta: float) -> None:
        self._lr, self._beta, self._momentum = outer_lr, outer_beta, torch.zeros(())

    def step(self, moved: Tensor) -> Tensor:
        g = torch.stack(swap(moved.bfloat16())).float().mean(0)
        self._momentum = self._beta * self._momentum + g
        return self._lr * (g + self._beta * self._momentum)


class SparseLoCo:
    """Sarfi et al. (2025): of each 4,096 elements of a decaying error buffer, the largest travel, as a 12-bit index and
    a 2-bit value. There is no other outer momentum."""

    every, chunk, bits = 15, 4096, 14
    kept = int(OUR_BITS * every * chunk - 32) // bits

    def __init__(self, outer_lr: float, outer_beta: float) -> None:
        self._lr, self._beta, self._error = outer_lr, outer_beta, torch.zeros(())

    def _encode(self, chunks: Tensor) -> Tensor:
        sizes, places = chunks.abs().topk(self.kept)
        large = torch.arange(self.kept) < self.kept // 2
        levels = torch.stack([sizes[:, ~large].mean(1), sizes[:, large].mean(1)], 1).bfloat16()
        codes = places << 2 | large << 1 | (chunks.gather(1, places) > 0)
        packed = np.packbits((codes[..., None] >> torch.arange(self.bits) & 1).numpy().astype(np.uint8))
        return torch.cat([levels.view(torch.uint8).flatten(), torch.from_numpy(packed)])

    def _decode(self, message: Tensor, count: int) -> Tensor:
        levels = message[: 4 * count].view(torch.bfloat16).view(count, 2).float()
        bits = torch.from_numpy(np.unpackbits(message[4 * count :].numpy(), count=count * self.kept * self.bits))
        codes = (bits.view(count, self.kept, self.bits).long() << torch.arange(self.bits)).sum(-1)
        values = levels.gather(1, codes >> 1 & 1) * (2 * (codes & 1) - 1)
        return torch.zeros(count, self.chunk).scatter_(1, codes >> 2, values)

    def step(self, moved: Tensor) -> Tensor:
        self._error = self._beta * self._error + F.pad(moved, (0, -len(moved) % self.chunk)).view(-1, self.chunk)
        sent = [self._decode(message, len(self._error)) for message in swap(self._encode(self._error))]
        self._error -= sent[dist.get_rank()]
        return self._lr * torch.stack(sent).mean(0).flatten()[: len(moved)]


PEERS: dict[str, Any] = {"diloco": DiLoCo, "sparseloco": SparseLoCo}


def train(job: Job, peer: str, outer: Values, rank: int, namespace: str, address: str, out: Path) -> None:
    """One of two ranks. Rank 0 writes lines like those of metrics.jsonl."""
    move_in(namespace, rank)
    os.environ["GLOO_SOCKET_IFNAME"] = "wire"
    torch.set_num_threads(1)
    s, rule = job.settings, PEERS[peer](**outer)
    plan = Plan(s, job.machine, job.model, 1, 1, 1, bool(s.compile), s.batch_size // 2)
    alone: Any = SimpleNamespace(rank=0, size=1, ranks_per_node=1)
    # Made before the group, so that its optimizer exchanges with nobody.
    engine = ShardedEngine(job.model.build(torch.float32, torch.device("cpu"), s.seed), plan, alone, None, Reporter())
    dist.init_process_group("gloo", f"tcp://{address}:29500", rank=rank, world_size=2)
    weights = engine._exchange.flat.replica.view(-1)
    shared, records, seconds, clock = weights.clone(), [], 0.0, time.perf_counter()
    batcher, split = Batcher(rank, 2, plan.micro_batch, pin=False), Split((1.0, 1.0), rank, (rank,))
    for step, batch in batcher.steps(job.rows("train"), range(1, s.steps + 1), s.batch_size, s.seed, lambda: split):
        engine._train(batch, learning_rate(s, step))
        if (s.steps - step) % rule.every == 0:
            weights.copy_(shared.add_(rule.step(weights - shared)))
        if step in (1, s.steps) or step % s.log_every == 0:
            seconds, clock = seconds + time.perf_counter() - clock, time.perf_counter()
            records.append({"step": step, "seconds": seconds})
    loss, targets = summed_loss(engine.loss, batcher, job.rows("validation"), Reporter())
    dist.all_reduce(total := torch.tensor(loss))
    if rank == 0:
        out.write_text(json.dumps([*records[:-1], records[-1] | {"val_loss": total.item() / targets}]))
    dist.barrier()
    os._exit(0)
