"""The rules as `torch.optim.Optimizer`s, for anyone's training loop."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from eftdist.optim.fusion import can_compile, fused
from eftdist.optim.rules import Hyper, Rule, find_rule
from eftdist.optim.update import Step, direction, scalar, sum_of_squares, update

# Compiling takes seconds, which a smaller group would not win back; and calling a kernel costs more than a small
# tensor's whole update.
_FUSE_GROUPS_FROM = 2**22
_FUSE_TENSORS_FROM = 2**14


def group_defaults(rule: Rule, lr: float, settings: dict[str, Any]) -> dict[str, Any]:
    h = rule.hyper(**settings)
    return {"lr": lr} | {name: getattr(h, name) for name in rule.reads}


def group_hyper(rule: Rule, group: dict[str, Any]) -> Hyper:
    """A parameter group's settings, checked."""
    if not isinstance(group["lr"], Tensor) and not 0 <= group["lr"] < math.inf:
        raise ValueError(f"lr must be in [0, ∞), not {group['lr']}")
    return rule.hyper(**{name: group[name] for name in rule.reads})


def _local(x: Tensor) -> Tensor:
    """This rank's part of an FSDP2 tensor."""
    return x.to_local() if hasattr(x, "to_local") else x


def _update_rounded(
    rule: Rule, h: Hyper, w: Tensor, remainder: Tensor, g: Tensor, state: list[Tensor], step: Step
) -> None:
    """For 16-bit weights: `remainder` keeps what rounding drops, so that small steps add up."""
    exact = w + remainder
    update(rule, h, exact, g, state, step)
    w.copy_(exact)
    remainder.copy_(exact - w)


class RuleOptimizer(torch.optim.Optimizer):
    """Any rule, by name or from `@rule`, with that rule's settings as keywords.

    `fused` compiles the update into one pass. By default that is done for large models, where a compiler exists.
    """

    def __init__(
        self, params: ParamsT, rule: str | Rule, lr: float, *, fused: bool | None = None, **settings: Any
    ) -> None:
        self._rule = find_rule(rule)
        super().__init__(params, group_defaults(self._rule, lr, settings) | {"fused": fused})

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_rule": self._rule}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        group_hyper(self._rule, self.defaults | param_group)
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # torch has just cast the state to each parameter's dtype, which would round it for 16-bit weights.
        for group, saved_group in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for param, index in zip(group["params"], saved_group["params"], strict=True):
                for name, saved in state_dict["state"].get(index, {}).items():
                    if name != "step" and isinstance(saved, Tensor):
                        dtype = torch.promote_types(param.dtype, torch.float32)
                        self.state[param][name] = saved.to(param.device, dtype, copy=True)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        work = [item for group in self.param_groups for item in self._work(group)]
        norm = self._norm(work) if self._rule.gain and work else None
        for param, h, step, fuse in work:
            if self._rule.gain and norm is not None:
                step = step._replace(gain=self._rule.gain(norm, h).to(param.device))
            self._update(param, h, step, fuse)
        return loss

    def _work(self, group: dict[str, Any]) -> Iterator[tuple[Tensor, Hyper, Step, bool]]:
        """Counts a step for each parameter that has a gradient, and yields what its update needs."""
        h = group_hyper(self._rule, group)
        large = sum(param.numel() for param in group["params"]) >= _FUSE_GROUPS_FROM
        for param in group["params"]:
            if param.grad is None:
                continue
            if param.grad.is_sparse or param.is_complex():
                raise ValueError(f"{self._rule.name} needs real parameters with dense gradients")
            state = self.state[param]
            if "step" not in state:
                dtype = torch.promote_types(param.dtype, torch.float32)
                names = self._rule.state + (("remainder",) if dtype != param.dtype else ())
                state.update({name: torch.zeros_like(param, dtype=dtype) for name in names}, step=0)
            state["step"] += 1
            fuse = large and param.numel() >= _FUSE_TENSORS_FROM if group["fused"] is None else group["fused"]
            step = Step(scalar(group["lr"], param.device), scalar(state["step"], param.device))
            yield param, h, step, fuse and can_compile(param.device)

    def _norm(self, work: list[tuple[Tensor, Hyper, Step, bool]]) -> Tensor:
        """‖u‖ over all parameters."""
        squares = []
        for param, h, step, _ in work:
            assert param.grad is not None
            if _local(param) is not param:
                raise ValueError(f"{self._rule.name} takes a norm of the whole model; shard it with ShardedOptimizer")
            state = [self.state[param][name] for name in self._rule.state]
            u = direction(self._rule, h, param, param.grad, state, step)[0]
            squares.append(sum_of_squares(u).to(work[0][0].device))
        return torch.stack(squares).sum().sqrt()

    def _update(self, param: Tensor, h: Hyper, step: Step, fuse: bool) -> None:
        assert param.grad is not None
        held = self.state[param]
        w, g, *state = tensors = [_local(x) for x in (param, param.grad, *(held[name] for name in self._rule.state))]
        if "remainder" in held:
            # Never fused: the compiler would drop the very rounding that the remainder measures.
            _update_rounded(self._rule, h, w, _local(held["remainder"]), g, state, step)
        elif fuse and all(x.is_contiguous() for x in tensors):
            fused(update, self._rule)(self._rule, h, w.view(-1), g.view(-1), [x.view(-1) for x in state], step)
        else:
            update(self._rule, h, w, g, state, step)


class EFT(RuleOptimizer):
    """w ← w·(1 − lr·wd) − lr·F(g). Takes `p1`, `p2`, `c1`, `c2`, `weight_decay` and `coupled_decay`."""

    def __init__(self, params: ParamsT, lr: float = 2e-3, **settings: Any) -> None:
        super().__init__(params, "eft", lr, **settings)


class EFToM(RuleOptimizer):
    """EFT on m ← βm + (1−β)g. Takes EFT's settings, `beta` and `lead`."""

    def __init__(self, params: ParamsT, lr: float = 2e-3, **settings: Any) -> None:
        super().__init__(params, "eftom", lr, **settings)


class PEFToM(RuleOptimizer):
    """EFT on v ← βv + g. Takes EFToM's settings, with p2 = 0.8 and c2 = 0 by default."""

    def __init__(self, params: ParamsT, lr: float = 0.1, **settings: Any) -> None:
        super().__init__(params, "peftom", lr, **settings)


class SignSGD(RuleOptimizer):
    """w ← w·(1 − lr·wd) − lr·sign(g). Takes `weight_decay` and `coupled_decay`."""

    def __init__(self, params: ParamsT, lr: float = 1e-3, **settings: Any) -> None:
        super().__init__(params, "signsgd", lr, **settings)


class Signum(RuleOptimizer):
    """SignSGD on m ← βm + (1−β)g. Takes SignSGD's settings, `beta` and `lead`."""

    def __init__(self, params: ParamsT, lr: float = 1e-4, **settings: Any) -> None:
        super().__init__(params, "signum", lr, **settings)
