"""The optimizer that is also the data-parallel exchange."""

import math
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.optim.optimizer import ParamsT

from eftdist.optim.fusion import can_compile
from eftdist.optim.groups import RuleGroups, is_cycled, with_betas
from eftdist.optim.rules import Hyper, Rule, find_rule, is_elementwise
from eftdist.optim.update import Step, clip_or_skip, direction, scalar, sum_of_squares
from eftdist.parallel.base import GroupStep
from eftdist.parallel.flat import Flat, align_replicas
from eftdist.parallel.groups import Grid
from eftdist.parallel.kinds import choose_gradient_exchange
from eftdist.parallel.modules import find_models, named_buffers
from eftdist.parallel.offload import Offload, state_memory
from eftdist.parallel.shards import export_shard, import_shards

FUSE_FROM = 2**22  # elements


class ShardedOptimizer(RuleGroups):
    """Data parallelism with each rank keeping master weights and state for its own shard. Use it in place of DDP.

    docs/library.md describes the arguments. After `step()`, `grad_norm` is the norm before clipping, and
    `wire_bytes` is what this rank sent.
    """

    _step_supports_amp_scaling = True  # so a GradScaler leaves skipping to step(), where all ranks decide alike

    def __init__(
        self,
        params: ParamsT,
        rule: str | Rule = "eftom",
        lr: float = 2e-3,
        *,
        exchange: str = "auto",
        clip: float | None = None,
        average: bool = True,
        ranks_per_node: int = 1,
        process_group: dist.ProcessGroup | None = None,
        state_dtype: torch.dtype = torch.float32,
        grad_dtype: torch.dtype | None = None,
        fused: bool | None = None,
        offload: Offload = False,
        model: torch.nn.Module | None = None,
        **settings: Any,
    ) -> None:
        if clip is not None and not 0 < clip < math.inf:
            raise ValueError(f"clip must be positive, or None, not {clip}")
        rule, self._clip, self._average = find_rule(rule), clip, average
        settings = with_betas(settings, rule)
        ranks = dist.get_world_size(process_group) if dist.is_initialized() else 1
        self._kind = choose_gradient_exchange(exchange, rule, rule.hyper(**settings), ranks)
        self.exchange = self._kind.name
        if warning := self._kind.warning(rule):
            warnings.warn(warning, stacklevel=2)
        super().__init__(params, rule, lr, settings)

        groups = [[param for param in group["params"] if param.requires_grad] for group in self.param_groups]
        if not any(groups):
            raise ValueError("no parameter requires a gradient")
        device = next(group for group in groups if group)[0].device
        self._grid = Grid.of(process_group, device, ranks_per_node if self._kind.pools else 1)
        self._flat = Flat(groups, grad_dtype)
        frozen = [param.detach() for group in self.param_groups for param in group["params"] if not param.requires_grad]
        align_replicas([*self._flat.replica.split(2**18), *frozen], self._grid.world)
        given = [param for group in self.param_groups for param in group["params"]]
        self._requires_grad = [(param, param.requires_grad) for param in given]
        self._models = []
        if self._grid.world.size > 1:
            self._models = find_models(given) if model is None else [model]
        self._has_buffers = bool(named_buffers(self._models))
        fuse = (self._flat.replica.numel() >= FUSE_FROM if fused is None else fused) and can_compile(device)
        rules = [self.rule_of(group) for group in self.param_groups]
        self.sharded_state = self._kind(self._flat, self._grid, rules, state_dtype, fuse, state_memory(device, offload))
        self.counts = torch.zeros(3, dtype=torch.int64, device=device)  # steps taken, skipped, and skipped in a row
        self.grad_norm = scalar(0.0, device)
        self.wire_bytes = 0

        self._overlapping = False
        self._ready: set[int] = set()  # parameters whose gradient is complete
        self._sent = 0  # buckets
        self._bytes_before = 0
        self._versions: list[int] | None = [param._version for param in self._flat.params]
        note_ready = weakref.WeakMethod(self._note_ready)  # the parameters must not keep this optimizer alive
        for index, param in enumerate(self._flat.params):
            param.register_post_accumulate_grad_hook(lambda _, index=index: (note := note_ready()) and note(index))

    def __getstate__(self) -> NoReturn:
        raise TypeError("a ShardedOptimizer is bound to its model and ranks: deepcopy or pickle its state_dict()")

    def _rule_defaults(self, rule: Rule) -> dict[str, Any]:
        chooses_lead = "lead" in rule.reads and "lead" not in self._settings
        return super()._rule_defaults(rule) | ({"lead": self._kind.default_lead(rule)} if chooses_lead else {})

    def _check_group(self, rule: Rule, h: Hyper) -> None:
        if hasattr(self, "_flat"):
            raise RuntimeError("the flat buffers are laid out once; pass every parameter group to the constructor")
        if not rule.matrix and not is_elementwise(rule):
            raise ValueError(f"{rule.name} does not work element by element, so declare it @rule(..., matrix=True)")
        if refusal := self._kind.refusal(rule, h):
            raise ValueError(refusal)

    @contextmanager
    def overlap(self) -> Iterator[None]:
        """Wrap a step's last backward pass in this, to send each bucket as soon as its gradients are complete."""
        self._flat.check_bound()
        self._overlapping = True
        try:
            yield
        finally:
            self._overlapping = False

    @torch.no_grad()
    def _note_ready(self, index: int) -> None:
        if index in self._ready or (self._sent and not self._overlapping):
            raise RuntimeError("a gradient grew after it was sent: use overlap() for the last backward pass only")
        if self._overlapping:
            self._ready.add(index)
            # Strictly in order, so that all ranks agree even where their graphs differ.
            buckets = self.sharded_state.buckets
            while self._sent < len(buckets) and buckets[self._sent].params <= self._ready:
                self.sharded_state.send(buckets[self._sent])
                self._sent += 1

    @torch.no_grad()
    def _adopt_changed_weights(self) -> None:
        """Updates the master weights of parameters that were changed from outside, as by model.load_state_dict(). Our
        own writes go to the flat buffer, and leave the parameters' versions alone."""
        versions, starts = [param._version for param in self._flat.params], self._flat.starts
        for index, before in enumerate(self._versions or ()):
            if before != versions[index]:
                self.sharded_state.adopt(slice(starts[index], starts[index + 1]))
        self._versions = versions

    def _unscale(self, scale: torch.Tensor | None) -> None:
        if self._kind.keeps_residual or self._sent:
            raise RuntimeError("loss scaling does not work under onebit or with overlap(). bf16 needs no GradScaler.")
        if scale is not None:
            self._flat.grad.div_(scale)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        if "grad_scale" in vars(self):  # a GradScaler sets it for the length of its call
            self._unscale(vars(self)["grad_scale"])
        self._finish_step(abandoned=False)
        return loss

    def _finish_step(self, abandoned: bool) -> None:
        self._flat.check_bound()
        if any(param.requires_grad != before for param, before in self._requires_grad):
            raise RuntimeError(
                "a parameter was frozen or unfrozen after the ShardedOptimizer was made, whose buffers are laid out "
                "once. Leave requires_grad on, and hold the parameter still by a group with lr=0."
            )
        self._adopt_changed_weights()
        exchange, world = self.sharded_state, self._grid.world
        exchange.fuse = exchange.fuse and not any(map(is_cycled, self.param_groups))
        for bucket in exchange.buckets[self._sent :]:
            exchange.send(bucket)
        self._sent, self._ready = 0, set()

        share = 1 / world.size if self._average else 1.0
        squares = exchange.squares() + ([scalar(math.nan, world.device)] if abandoned else [])
        self.grad_norm = exchange.total(squares).sqrt() * share
        finite, clip = clip_or_skip(self.grad_norm, self._clip, self.counts)
        t, scale = self.counts[0].double(), clip * share
        groups = [
            GroupStep(rule, self.hyper_of(group), Step(scalar(group["lr"], world.device), t, scale, finite))
            for rule, group in zip(exchange.rules, self.param_groups, strict=True)
        ]
        exchange.apply(self._with_gains(groups), clip, seed=self.counts[0])
        self._broadcast_buffers()
        sent = world.meter.bytes_to.total()
        self.wire_bytes, self._bytes_before = sent - self._bytes_before, sent

    def _broadcast_buffers(self) -> None:
        """As under DDP, every rank takes the first rank's buffers, such as the statistics of batch norm."""
        buffers = list(named_buffers(self._models).values()) if self._has_buffers else []
        if buffers:
            joined = torch.cat([buffer.reshape(-1).view(torch.uint8) for buffer in buffers])
            parts = self._grid.world.broadcast(joined).split([buffer.nbytes for buffer in buffers])
            for buffer, part in zip(buffers, parts, strict=True):
                buffer.data.copy_(part.clone().view(buffer.dtype).view(buffer.shape))

    def _with_gains(self, groups: list[GroupStep]) -> list[GroupStep]:
        exchange = self.sharded_state
        for rule in dict.fromkeys(group.rule for group in groups):
            if not rule.gain:
                continue
            squares = []
            buckets = [bucket for bucket in exchange.owned() if groups[bucket.group].rule is rule]
            for bucket, w, state in exchange.staged(buckets, write_back=False):
                _, h, step = groups[bucket.group]
                squares.append(sum_of_squares(direction(rule, h, w, exchange.gradient(bucket), state, step)[0]))
            norm = exchange.total(squares).sqrt()
            for index, group in enumerate(groups):
                if group.rule is rule:
                    groups[index] = group._replace(step=group.step._replace(gain=rule.gain(norm, group.h)))
        return groups

    @torch.no_grad()
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Under `onebit` this does nothing: what the buffer holds after a step is the error to feed back.

        After `overlap()` with no `step()`, buckets are in flight. They finish as a step that all ranks skip.
        """
        if self._ready:
            self._finish_step(abandoned=True)
        if not self._kind.keeps_residual:
            self._flat.grad.zero_()

    @property
    def skipped_steps(self) -> int:
        """Steps that every rank skipped because the gradient was not finite. Reading it waits for the device."""
        return int(self.counts[1])

    @property
    def seconds_waited(self) -> float:
        """How long this rank has waited for the others and the network, in all."""
        return self._grid.world.meter.seconds_waited()

    def reset(self) -> None:
        """Zeroes the optimizer's state and its counts of steps. The weights stay as they are."""
        self.counts.zero_()
        for name in self.sharded_state.tensors.keys() - {"master"}:
            self.sharded_state.tensors[name].zero_()

    def state_dict(self) -> dict[str, Any]:
        """Returns this rank's shard. Every rank saves its own, beside the model's weights."""
        if self._versions is not None:
            self._adopt_changed_weights()
        groups = [{name: value for name, value in group.items() if name != "params"} for group in self.param_groups]
        return {"state": export_shard(self.sharded_state, self.counts), "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any] | Sequence[dict[str, Any]]) -> None:
        """Takes this rank's own `state_dict()`; or a list of every rank's, which loads on any number of ranks."""
        saved = [state_dict] if isinstance(state_dict, dict) else state_dict
        import_shards(self.sharded_state, self.counts, [each["state"] for each in saved])
        for group, settings in zip(self.param_groups, saved[0]["param_groups"], strict=True):
            group.update(settings)
            if "counts_padding" in self.rule_of(group).reads:  # a state from before the setting always counted it
                group["counts_padding"] = settings.get("counts_padding", True)
        self._versions = None  # the model's weights may be loaded after this, and belong to these masters
