"""Every node's copy of the model and of the optimizer's state, stepped together in one process.

The model, the rows of each step and the update rules are eftdist's own. Only the processes and the link are left out,
which makes a run of a tiny model many times cheaper. tests/benchmarks/test_nodes.py compares it with real ranks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from eftdist.data.rows import RowBatch
from eftdist.optim.rules import Hyper, Rule
from eftdist.optim.update import Step, scalar, update
from eftdist.parallel.codec import BLOCK
from eftdist.parallel.flat import Flat
from eftdist.run.config.schedule import LrSchedule
from eftdist.run.engines.sharded import parameter_groups
from eftdist.run.job import Job

MICRO_BATCH = 8  # rows
_CPU, _IGNORED = torch.device("cpu"), -100

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
_compiled_losses: dict[str, Loss] = {}


@dataclass
class Group:
    """Parameters that one call of an update rule can take together."""

    rule: Rule
    hyper: Hyper
    peak_lr: float
    shape: tuple[int, ...]  # of a matrix under a matrix rule, and otherwise of a block
    blocks: Tensor
    state: list[Tensor]


def _ids_and_targets(rows: RowBatch) -> tuple[Tensor, Tensor]:
    ids, has_target = torch.from_numpy(rows.ids), torch.from_numpy(rows.predicted).roll(-1, 1)
    return ids, torch.where(has_target, ids.roll(-1, 1), _IGNORED)


def _loss_of_flat_weights(model: Any, flat: Flat) -> Loss:
    names = {param: name for name, param in model.named_parameters()}
    shapes = {names[param]: param.shape for param in flat.params}
    sizes = [(stop - start) * BLOCK for start, stop in pairwise(flat.starts)]

    def summed_loss(weights: Tensor, ids: Tensor, targets: Tensor) -> Tensor:
        parts = zip(shapes.items(), weights.flatten().split(sizes), strict=True)
        params = {name: part[: shape.numel()].view(shape) for (name, shape), part in parts}
        logits = torch.func.functional_call(model, params, kwargs={"input_ids": ids, "use_cache": False}).logits
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=_IGNORED, reduction="sum")

    return summed_loss


class Replicas:
    """`weights` is [nodes, blocks, 128], laid out as in a real run."""

    def __init__(self, job: Job, nodes: int, micro_batch: int = MICRO_BATCH) -> None:
        """Every micro-batch has as many rows, so that one compilation serves every run."""
        self.settings, self.nodes, self._micro_batch = job.settings, nodes, micro_batch
        self._train_rows, self._validation_rows = job.corpus.stream(), job.corpus.validation[0][0].rows
        model = job.model.build(torch.float32, _CPU, job.settings.seed)
        groups = parameter_groups(model, cast(Any, job))  # It reads only the settings and the model's spec.
        self.flat = Flat([group["params"] for group in groups], None)
        self.weights = self.flat.replica.repeat(nodes, 1, 1)
        self.groups = self._merged(groups)
        self._loss = self._training_loss = _loss_of_flat_weights(model, self.flat)
        if job.settings.compile:
            layout = repr((job.model.config, self.flat.starts))
            self._training_loss = _compiled_losses.setdefault(layout, torch.compile(self._loss, dynamic=False))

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
        """Returns each node's gradient of its mean loss. Rows are dealt to the nodes in turn, as in a real run."""
        all_ids, all_targets = _ids_and_targets(self._train_rows.rows_at_once(step))
        gradients = torch.zeros_like(self.weights)
        for node in range(self.nodes):
            weights = self.weights[node].clone().requires_grad_()
            ids, targets = (x[node :: self.nodes].contiguous() for x in (all_ids, all_targets))
            for micro_batch in zip(ids.split(self._micro_batch), targets.split(self._micro_batch), strict=True):
                gradients[node] += torch.autograd.grad(self._training_loss(weights, *micro_batch), weights)[0]
            gradients[node] /= (targets != _IGNORED).sum()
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

    @torch.no_grad()
    def validation_loss(self, weights: Tensor) -> float:
        ids, targets = _ids_and_targets(self._validation_rows.take_all())
        total = sum(self._loss(weights, *batch).item() for batch in zip(ids.split(64), targets.split(64), strict=True))
        return total / int((targets != _IGNORED).sum())
