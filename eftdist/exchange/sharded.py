"""The optimizer that is also the data-parallel exchange."""

import math
import warnings
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from eftdist.comm.transport import Wire
from eftdist.exchange.base import Exchange, Settings
from eftdist.exchange.dense import Dense
from eftdist.exchange.flat import Flat
from eftdist.exchange.onebit import OneBit
from eftdist.exchange.shards import export_shard, import_shards
from eftdist.exchange.vote import Vote
from eftdist.optim.fusion import can_compile
from eftdist.optim.optimizers import group_defaults, group_hyper
from eftdist.optim.rules import Hyper, Rule, find_rule
from eftdist.optim.update import Step, direction, scalar, sum_of_squares

EXCHANGES: dict[str, type[Exchange]] = {"dense": Dense, "onebit": OneBit, "vote": Vote}
_FUSE_FROM = 2**22  # elements


def choose_exchange(asked: str, rule: Rule, h: Hyper, ranks: int) -> str:
    """`auto` compresses only where the update is signs already, so that other rules run exactly unless asked."""
    if asked == "auto":
        return "onebit" if ranks > 1 and rule.in_sign_limit(h) else "dense"
    if asked not in EXCHANGES:
        raise ValueError(f"unknown exchange {asked!r}; choose from auto, {', '.join(EXCHANGES)}")
    if asked == "vote" and rule.sign_size(h) is None:
        raise ValueError(
            f"vote needs a sign rule (signsgd, signum, lion, or p1 = 2 and p2 = 0), and {rule.name} is not one. "
            "onebit takes any rule."
        )
    return asked


def default_lead(exchange: str, rule: Rule) -> float:
    """Fed-back errors arrive late, and sign-like rules answer a lag with larger swings; looking ahead cancels it."""
    return 2.0 if exchange == "onebit" and "lead" in rule.reads and rule.state else 0.0


def momentum_warning(exchange: str, rule: Rule) -> str | None:
    if exchange == "onebit" and not rule.state:
        return f"{rule.name} has no momentum to average out the noise of onebit, so expect a higher loss than dense"
    return None


def judge(norm: Tensor, clip: float | None, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Whether a step with this gradient norm is taken, and clipping's factor (0 if it is not).

    Advances `counts`: the steps taken, skipped, and skipped in a row.
    """
    finite = norm.isfinite()
    counts.copy_(torch.stack([counts[0] + finite, counts[1] + ~finite, (counts[2] + 1) * ~finite]))
    factor = (clip / (norm + 1e-6)).clamp(max=1) if clip else torch.ones_like(norm)
    return finite, torch.where(finite, factor, 0.0)


class ShardedOptimizer(torch.optim.Optimizer):
    """Data parallelism with each rank keeping master weights and state for its own share. Use it in place of DDP.

    docs/library.md describes the arguments. After `step()`, `grad_norm` is the norm before clipping, and
    `wire_bytes` is what this rank sent.
    """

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
        state_dtype: torch.dtype = torch.float32,
        grad_dtype: torch.dtype | None = None,
        fused: bool | None = None,
        **settings: Any,
    ) -> None:
        if clip is not None and not 0 < clip < math.inf:
            raise ValueError(f"clip must be positive, or None, not {clip}")
        self._rule, self._clip, self._average = find_rule(rule), clip, average
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        self.exchange = choose_exchange(exchange, self._rule, self._rule.hyper(**settings), ranks)
        if "lead" in self._rule.reads:
            settings.setdefault("lead", default_lead(self.exchange, self._rule))
        if warning := momentum_warning(self.exchange, self._rule):
            warnings.warn(warning, stacklevel=2)
        super().__init__(params, group_defaults(self._rule, lr, settings))

        groups = [[param for param in group["params"] if param.requires_grad] for group in self.param_groups]
        if not any(groups):
            raise ValueError("no parameter requires a gradient")
        device = next(group for group in groups if group)[0].device
        self._wire = Wire(device, 1 if self.exchange == "vote" else ranks_per_node)
        self._flat = Flat(groups, self._wire, grad_dtype)
        self._align_replicas()
        fuse = (self._flat.replica.numel() >= _FUSE_FROM if fused is None else fused) and can_compile(device)
        self._exchange = EXCHANGES[self.exchange](self._flat, self._wire, self._rule, state_dtype, fuse)
        self._counts = torch.zeros(3, dtype=torch.int64, device=device)
        self.grad_norm = scalar(0.0, device)
        self.wire_bytes = 0

        self._overlapping = False
        self._ready: set[int] = set()  # parameters whose gradient is complete
        self._sent = 0  # buckets
        self._bytes_before = 0
        note_ready = weakref.WeakMethod(self._note_ready)  # the parameters must not keep this optimizer alive
        for index, param in enumerate(self._flat.params):
            param.register_post_accumulate_grad_hook(lambda _, index=index: (note := note_ready()) and note(index))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_flat"):
            raise RuntimeError("the flat buffers are laid out once; pass every parameter group to the constructor")
        choose_exchange(self.exchange, self._rule, group_hyper(self._rule, self.defaults | param_group), 1)
        super().add_param_group(param_group)

    def _align_replicas(self) -> None:
        """Ranks that were seeded alike send a checksum, not the model."""
        if self._wire.size == 1:
            return
        checksum = 0
        for bucket in self._flat.buckets:
            checksum = zlib.crc32(self._flat.replica[bucket.blocks].view(torch.uint8).cpu().numpy().data, checksum)
        blocks = self._flat.blocks
        extremes = torch.tensor([blocks, -blocks, checksum, -checksum], device=self._wire.device)
        dist.all_reduce(extremes, dist.ReduceOp.MAX)
        if extremes[0] != -extremes[1]:
            raise ValueError("the ranks were given models of different sizes")
        if extremes[2] != -extremes[3]:
            dist.broadcast(self._flat.replica, 0)

    @contextmanager
    def overlap(self) -> Iterator[None]:
        """Around a step's last backward pass: sends each bucket as soon as its gradients are complete."""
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
            while self._sent < len(self._flat.buckets) and self._flat.buckets[self._sent].params <= self._ready:
                self._exchange.send(self._flat.buckets[self._sent])
                self._sent += 1

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self._flat.check_bound()
        for bucket in self._flat.buckets[self._sent :]:
            self._exchange.send(bucket)
        self._sent, self._ready = 0, set()

        share = 1 / self._wire.size if self._average else 1.0
        self.grad_norm = self._exchange.squares().sqrt() * share
        finite, clip = judge(self.grad_norm, self._clip, self._counts)
        device, t = self._wire.device, self._counts[0].double()
        settings: Settings = [
            (group_hyper(self._rule, group), Step(scalar(group["lr"], device), t, clip * share, finite))
            for group in self.param_groups
        ]
        self._exchange.apply(self._with_gain(settings), clip, seed=self._counts[0])
        self.wire_bytes, self._bytes_before = self._wire.bytes_sent - self._bytes_before, self._wire.bytes_sent
        return loss

    def _with_gain(self, settings: Settings) -> Settings:
        if not self._rule.gain:
            return settings
        exchange, squares = self._exchange, []
        for bucket in exchange.owned():
            h, step = settings[bucket.group]
            w, g, state = exchange.weights(bucket), exchange.gradient(bucket), exchange.state(bucket)
            squares.append(sum_of_squares(direction(self._rule, h, w, g, state, step)[0]))
        norm = exchange.total(squares).sqrt()
        return [(h, step._replace(gain=self._rule.gain(norm, h))) for h, step in settings]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Under `onebit` this does nothing: what the buffer holds after a step is the error to feed back."""
        if not self._exchange.keeps_residual:
            self._flat.grad.zero_()

    @property
    def skipped_steps(self) -> int:
        """Steps that every rank skipped because the gradient was not finite. Reading it waits for the device."""
        return int(self._counts[1])

    @property
    def seconds_waited(self) -> float:
        """How long this rank has waited for the others and the network, in all."""
        return self._wire.seconds_waited()

    def state_dict(self) -> dict[str, Any]:
        """This rank's share. Every rank saves its own, beside the model's weights."""
        groups = [{name: value for name, value in group.items() if name != "params"} for group in self.param_groups]
        return {"state": export_shard(self._exchange, self._counts), "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any] | Sequence[dict[str, Any]]) -> None:
        """Takes this rank's own `state_dict()`; or a list of every rank's, which loads on any number of ranks."""
        saved = [state_dict] if isinstance(state_dict, dict) else state_dict
        import_shards(self._exchange, self._counts, [each["state"] for each in saved])
        for group, settings in zip(self.param_groups, saved[0]["param_groups"], strict=True):
            group.update(settings)
