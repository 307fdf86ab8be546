"""Every node's copy of the model and of the optimizer's state, stepped together in one process.

The model, the rows of each step and the update rules are eftdist's own. Only the processes and the link are left out,
which makes a run of a tiny model many times cheaper. tests/benchmarks/test_nodes.py compares it with real ranks.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor

from eftdist.optim.rules import Hyper, Rule
from eftdist.optim.update import Step, scalar, update
from eftdist.parallel.codec import BLOCK
from eftdist.parallel.flat import Flat
from eftdist.parallel.split import Split
from eftdist.reporter import Reporter
from eftdist.run.assembly import vocabulary_blocks
from eftdist.run.batches import Batcher, summed_loss
from eftdist.run.config.schedule import LrSchedule
from eftdist.run.engines.sharded import parameter_groups
from eftdist.run.job import Job

MICRO_BATCH = 8  # rows
_CPU = torch.device("cpu")


@dataclass
class Group:
    """Parameters that one call of an update rule can take together."""

    rule: Rule
    hyper: Hyper
    peak_lr: float
    shape: tuple[int, ...]  # of a matrix under a matrix rule, and otherwise of a block
    blocks: Tensor
    state: list[Tensor]


class Replicas:
    """`weights` is [nodes, blocks, 128] in float32, laid out as in a real run. The nodes take turns in one model."""

    def __init__(self, job: Job, rows: list[int], micro_batch: int = MICRO_BATCH) -> None:
        """`rows` are each node's rows of a step."""
        self.settings, self.nodes, self.rows = job.settings, len(rows), rows
        self._batcher = Batcher(0, 1, micro_batch, pin=False)
        self._train_rows, self._validation_rows = job.corpus.stream(), job.corpus.validation[0][0].rows
        dtype = torch.float32 if job.settings.precision == "fp32" else torch.bfloat16
        model = job.model.build(dtype, _CPU, job.settings.seed)
        groups = parameter_groups(model, cast(Any, job))  # It reads only the settings and the model's spec.
        self.flat = Flat([group["params"] for group in groups], None)
        self.vocabulary = vocabulary_blocks(job.model.by_role(model), self.flat.params)
        self.weights = self.flat.replica.float().repeat(self.nodes, 1, 1)
        self.groups = self._merged(groups)
        self._loss = job.model.loss(model, compiled=bool(job.settings.compile), recompute=False)

    def _merged(self, groups: list[dict[str, Any]]) -> list[Group]:
        spans = dict(zip(self.flat.params, pairwise(self.flat.starts), strict=True))
        blocks_by_kind: dict[tuple[Rule, Hyper, float, tuple[int, ...]], list[int]] = {}
        for group in groups:
            rule = group["rule"]
            hyper = rule.hyper(**{name: group[name] for name in rule.reads if name in group})
            for param in group["params"]:
                if rule.matrix and param.numel() % BLOCK:
                    raise ValueError(f"a simulated matrix must fill whole blocks, and {tuple(param.shape)} does not")
                kind = (rule, hyper, group["peak"], tuple(param.shape) if rule.matrix else (BLOCK,))
                blocks_by_kind.setdefault(kind, []).extend(range(*spans[param]))
        merged = []
        for (rule, hyper, peak_lr, shape), blocks in blocks_by_kind.items():
            state = [torch.zeros(self.nodes, len(blocks), BLOCK).view(-1, *shape) for _ in rule.state]
            merged.append(Group(rule, hyper, peak_lr, shape, torch.tensor(blocks), state))
        return merged

    def gradients(self, step: int) -> Tensor:
        """Returns each node's gradient of its mean loss. Rows are dealt to the nodes as in a real run."""
        rows, gradients = self._train_rows.rows_at_once(step), torch.empty_like(self.weights)
        for node in range(self.nodes):
            self.flat.replica.copy_(self.weights[node])
            self.flat.grad.zero_()
            batch = self._batcher.batch(rows, Split(tuple(self.rows), node, (node,)))
            for micro_batch in batch.micro_batches:
                (self._loss(micro_batch) / batch.targets).backward()
            gradients[node] = self.flat.grad
        return gradients

    def step(self, step: int) -> None:
        """Takes one optimizer step on every node. Steps count from 1."""
        gradients, schedule = self.gradients(step), LrSchedule(self.settings).rate(step) / self.settings.lr
        if self.settings.clip:
            norms = torch.linalg.vector_norm(gradients, dim=(1, 2), keepdim=True)
            gradients *= (self.settings.clip / (norms + 1e-6)).clamp(max=1)
        for group in self.groups:
            w, g = (x.index_select(1, group.blocks).view(-1, *group.shape) for x in (self.weights, gradients))
            scalars = Step(scalar(schedule * group.peak_lr, _CPU), scalar(step, _CPU))
            if group.rule.row_state:
                scalars = scalars._replace(row_share=self.flat.real[group.blocks].repeat(self.nodes)[:, None] / BLOCK)
            update(group.rule, group.hyper, w, g, group.state, scalars)
            self.weights.index_copy_(1, group.blocks, w.view(self.nodes, -1, BLOCK))

    def validation_loss(self, weights: Tensor) -> float:
        self.flat.replica.copy_(weights)
        total, targets = summed_loss(self._loss, Batcher(0, 1, 64, pin=False), self._validation_rows, Reporter())
        return total / targets
