"""The update rules, as pure functions of tensors.

A rule is `function(g, *state, h, t) -> (u, *new_state)`: the gradient, the rule's state (zeros at first), the settings
and the number of this step, from 1. `update.py` then takes the step w ← w·(1 − lr·wd) − lr·u.

Most rules work element by element, and so give the same result on any slice of a model. A matrix rule gets whole
matrices, as a batch [n, rows, columns].
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eftdist.optim.fusion import has_bf16

Outputs = tuple[Tensor, ...]


@dataclass(frozen=True)
class Hyper:
    """The settings that a rule may read. The learning rate is not among them, because it moves."""

    p1: float = 0.98
    p2: float = 0.2
    c1: float = 1.0
    c2: float = 1.0
    beta: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    lead: float = 0.0
    weight_decay: float = 5e-4
    coupled_decay: bool = False
    polar_express: bool | None = None
    counts_padding: bool = False  # a row's mean square takes in the zeros that fill a tensor's last block

    def ahead(self, m: Tensor, before: Tensor) -> Tensor:
        """Nesterov look-ahead: returns the momentum `m` plus `lead` times its last change. 1 is Nesterov's own."""
        return saturate(m + self.lead * self.beta * (m - before)) if self.lead else m


HYPER_NAMES = tuple(setting.name for setting in fields(Hyper))
_DECAY = ("weight_decay", "coupled_decay")


class Interval(NamedTuple):
    low: float
    high: float
    ends: str = "[)"

    def __contains__(self, x: Any) -> bool:
        above = x >= self.low if self.ends[0] == "[" else x > self.low
        return above and (x <= self.high if self.ends[1] == "]" else x < self.high)

    def __str__(self) -> str:
        return f"{self.ends[0]}{self.low:g}, {self.high:g}{self.ends[1]}".replace("inf", "∞")


_RANGES = {"p1": Interval(0, 2, "(]"), "eps": Interval(0, math.inf, "()")}
_RANGES |= dict.fromkeys(("p2", "beta", "beta2"), Interval(0, 1))
_RANGES |= dict.fromkeys(("c1", "c2", "lead", "weight_decay"), Interval(0, math.inf))


def _no_sign_size(h: Hyper) -> float | None:
    return None


@dataclass(frozen=True, eq=False)
class Rule:
    """An update function, with the names of its state, and the settings that it reads."""

    name: str
    function: Callable[..., Outputs]
    state: tuple[str, ...] = ()
    reads: tuple[str, ...] = HYPER_NAMES
    defaults: Mapping[str, float] = field(default_factory=dict)  # where they are not Hyper's
    # A factor for u that depends on ‖u‖ over the whole model: the one thing that shards must share.
    gain: Callable[[Tensor, Hyper], Tensor] | None = None
    # The size of every non-zero element of u, under settings where the rule only gives signs; else None.
    sign_size: Callable[[Hyper], float | None] = _no_sign_size
    finite_time: bool = False  # F, or its sign limit
    ranges: Mapping[str, Interval] | None = None  # where they are not the usual ones
    matrix: bool = False
    row_state: tuple[str, ...] = ()  # the parts of `state` that have one value for each row, along the last dimension

    def hyper(self, **settings: float) -> Hyper:
        """Returns the defaults, overridden by `settings`. Raises ValueError, with the range, for one outside it."""
        for name in settings.keys() - self.reads:
            raise ValueError(f"{self.name} takes no {name}; it takes {', '.join(self.reads)}")
        h = Hyper(**{**self.defaults, **settings})  # type: ignore[arg-type]
        for name, interval in {**_RANGES, **(self.ranges or {})}.items():
            if getattr(h, name) not in interval:
                raise ValueError(f"{name} must be in {interval} for {self.name}, not {getattr(h, name)}")
        if h.c1 == h.c2 == 0:
            raise ValueError("c1 and c2 are both 0, so no weight would move")
        return h

    def in_sign_limit(self, h: Hyper) -> bool:
        return self.finite_time and self.sign_size(h) is not None

    def __deepcopy__(self, memo: object) -> "Rule":
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickled optimizer holds its rule, and an older pickle lacks what the rule has declared since."""
        current = RULES.get(state["name"])
        self.__dict__.update(vars(current) if current and current.function is state["function"] else state)


def _each_matrix(function: Callable[..., Outputs], *arguments: Any) -> Outputs:
    *batches, h, t = arguments
    results = [function(*matrices, h, t) for matrices in zip(*batches, strict=True)]
    return tuple(torch.stack(outputs) for outputs in zip(*results, strict=True))


def rule(*state: str, matrix: bool = False) -> Callable[[Callable[..., Outputs]], Rule]:
    """Decorate `function(g, *state, h, t) -> (u, *new_state)` as a rule whose state has these names. With `matrix`,
    each call gets one whole matrix."""
    if not matrix:
        return lambda function: Rule(function.__name__, function, state)
    return lambda function: Rule(function.__name__, partial(_each_matrix, function), state, matrix=True)


@cache
def is_elementwise(rule: Rule) -> bool:
    """Finds out by trial: the result must depend neither on the tensor's shape nor on an element's neighbours."""
    if rule.matrix or rule is RULES.get(rule.name):
        return not rule.matrix

    def u(g: Tensor) -> Tensor:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            state = [g.abs() / 2 for _ in rule.state]
            return rule.function(g.clone(), *state, rule.hyper(), torch.ones((), dtype=torch.float64))[0].flatten()

    g = torch.arange(1.0, 257).sin()
    changed = torch.cat([g[:64], 5 * g[64:].flip(0) + 3])
    try:
        trials = [u(g), u(g.view(2, 128)), u(changed)]
    except (RuntimeError, IndexError, ValueError):  # as the functions of matrices raise for a vector
        return False
    return all(torch.allclose(trials[0][:64], other[:64], rtol=1e-4, equal_nan=True) for other in trials[1:])


def saturate(x: Tensor) -> Tensor:
    largest = torch.finfo(x.dtype).max
    return x.clamp(-largest, largest)


def force(x: Tensor, h: Hyper) -> Tensor:
    """F(x) = sign(x)·(c1·|x|^p2 + c2·|x|^(2−p1)). Both powers share one logarithm, which halves their cost."""
    terms = [(c, p) for c, p in ((h.c1, h.p2), (h.c2, 2 - h.p1)) if c]
    if not any(p for _, p in terms):
        return x.sign() * (h.c1 + h.c2)
    # The logarithm of 0 is slow, and sign(x) zeroes those elements anyway.
    sign = x.sign()
    log = (x.abs() + (1 - sign.abs())).log()
    first, *second = [c * (p * log).exp() if p else c for c, p in terms]
    return saturate(sign * (first + second[0] if second else first))


def _average(m: Tensor, g: Tensor, beta: float) -> Tensor:
    return beta * m + (1 - beta) * g


def _root_mean_square(root: Tensor, x: Tensor, beta: float) -> Tensor:
    """√(β·root² + (1−β)·x²). Keeping the root means that no square can overflow or vanish."""
    return torch.hypot(math.sqrt(beta) * root, math.sqrt(1 - beta) * x)


def _adam_ratio(m: Tensor, root: Tensor, h: Hyper, t: Tensor) -> Tensor:
    """m̂/(√v̂ + ε), with the corrections applied after the division, where they cannot overflow."""
    correction = (1 - h.beta2**t).sqrt()
    return m / (root + h.eps * correction) * (correction / (1 - h.beta**t))


def eft(g: Tensor, h: Hyper, t: Tensor) -> Outputs:
    """u = F(g)"""
    return (force(g, h),)


def eftom(g: Tensor, m: Tensor, h: Hyper, t: Tensor) -> Outputs:
    """m ← βm + (1−β)g; u = F(m)"""
    new = _average(m, g, h.beta)
    return force(h.ahead(new, m), h), new


def peftom(g: Tensor, v: Tensor, h: Hyper, t: Tensor) -> Outputs:
    """v ← βv + g; u = F(v). Both terms read the new v, as in the paper's equation 12b and unlike its algorithm 3."""
    ahead, new = sgdm(g, v, h, t)
    return force(ahead, h), new


def signsgd(g: Tensor, h: Hyper, t: Tensor) -> Outputs:
    """u = sign(g)"""
    return (g.sign(),)


def signum(g: Tensor, m: Tensor, h: Hyper, t: Tensor) -> Outputs:
    """m ← βm + (1−β)g; u = sign(m)"""
    new = _average(m, g, h.beta)
    return h.ahead(new, m).sign(), new


def fxts(g: Tensor, m: Tensor, h: Hyper, t: Tensor) -> Outputs:
    """m ← βm + (1−β)g; u = m·fxts_gain(‖m‖)"""
    new = _average(m, g, h.beta)
    return h.ahead(new, m), new


def fxts_gain(norm: Tensor, h: Hyper) -> Tensor:
    """c1/‖m‖^((p1−2)/(p1−1)) + c2/‖m‖^((p2−2)/(p2−1))"""
    gain = h.c1 * norm ** ((2 - h.p1) / (h.p1 - 1)) + h.c2 * norm ** ((2 - h.p2) / (h.p2 - 1))
    return torch.where(norm > 0, gain, 0.0)


def sgd(g: Tensor, h: Hyper, t: Tensor) -> Outputs:
    """u = g"""
    return (g,)


def sgdm(g: Tensor, v: Tensor, h: Hyper, t: Tensor) -> Outputs:
    """v ← βv + g; u = v"""
    new = saturate(h.beta * v + g)
    return h.ahead(new, v), new


def adamw(g: Tensor, m: Tensor, root: Tensor, h: Hyper, t: Tensor) -> Outputs:
    """m ← βm + (1−β)g; v ← β₂v + (1−β₂)g²; u = m̂/(√v̂ + ε)"""
    new = _average(m, g, h.beta)
    root = _root_mean_square(root, g, h.beta2)
    return _adam_ratio(h.ahead(new, m), root, h, t), new, root


def rowadam(g: Tensor, m: Tensor, root: Tensor, h: Hyper, t: Tensor) -> Outputs:
    """Adam with one second moment for each row, and so with half its state. Sharded state has rows of 128, and
    `Step.row_share` makes up for the zeros that fill a tensor's last."""
    new = _average(m, g, h.beta)
    size = torch.linalg.vector_norm(g, dim=-1, keepdim=True, dtype=torch.float64) / math.sqrt(g.shape[-1])
    root = _root_mean_square(root, size.to(g.dtype), h.beta2)
    return _adam_ratio(h.ahead(new, m), root, h, t), new, root


def adabelief(g: Tensor, m: Tensor, root: Tensor, h: Hyper, t: Tensor) -> Outputs:
    """m ← βm + (1−β)g; s ← β₂s + (1−β₂)(g − m)² + ε; u = m̂/(√ŝ + ε)"""
    new = _average(m, g, h.beta)
    root = _root_mean_square(root, saturate(g - new), h.beta2)
    root = torch.hypot(root, torch.full_like(root, math.sqrt(h.eps)))
    return _adam_ratio(h.ahead(new, m), root, h, t), new, root


def lion(g: Tensor, m: Tensor, h: Hyper, t: Tensor) -> Outputs:
    """u = sign(βm + (1−β)g); m ← β₂m + (1−β₂)g. It looks ahead by itself, and so takes no lead."""
    return _average(m, g, h.beta).sign(), _average(m, g, h.beta2)


# Each step maps a singular value σ to aσ + bσ³ + cσ⁵. Both lists trade precision for speed: all but the smallest
# values end between 0.7 and 1.2. Polar Express lifts smaller ones, and needs all to start a little below 1.
_NEWTON_SCHULZ = [(3.4445, -4.775, 2.0315)] * 5  # Jordan et al., 2024
_POLAR_EXPRESS = [  # Amsel et al., 2025
    (8.1566 / 1.01, -22.4833 / 1.01**3, 15.8788 / 1.01**5),
    (4.0429, -2.8089, 0.5),
    (3.8917, -2.7725, 0.5061),
    (3.2858, -2.3681, 0.4645),
    (2.3465, -1.7098, 0.4232),
]


def orthogonalize(x: Tensor, polar_express: bool | None = None) -> Tensor:
    """Approximates U·Vᵀ of each matrix U·Σ·Vᵀ in `x`."""
    if x.shape[-2] > x.shape[-1]:  # so that X·Xᵀ is the smaller square
        return orthogonalize(x.mT, polar_express).mT
    dtype, tiny = x.dtype, torch.finfo(x.dtype).tiny
    x = x / x.abs().amax((-2, -1), keepdim=True).clamp(min=tiny)  # first, so that no square overflows or vanishes
    x = x / torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True).clamp(min=tiny)
    if dtype == torch.float32 and has_bf16(x.device):
        x = x.bfloat16()
    for a, b, c in _POLAR_EXPRESS if polar_express else _NEWTON_SCHULZ:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(dtype)


def muon(g: Tensor, m: Tensor, h: Hyper, t: Tensor) -> Outputs:
    """m ← βm + (1−β)g; u = 0.2·√max(rows, columns)·U·Vᵀ for m = U·Σ·Vᵀ: the sign of each singular value, at about
    the size of AdamW's update (Liu et al., 2025)."""
    new = _average(m, g, h.beta)
    return 0.2 * math.sqrt(max(g.shape[-2:])) * orthogonalize(h.ahead(new, m), h.polar_express), new


def _force_sign_size(h: Hyper) -> float | None:
    return h.c1 + h.c2 if (h.p2 == 0 or h.c1 == 0) and (h.p1 == 2 or h.c2 == 0) else None


def _unit_sign_size(h: Hyper) -> float | None:
    return 1.0


_FORCE = ("p1", "p2", "c1", "c2", *_DECAY)
_MOMENTUM = ("beta", "lead")
_ADAM = (*_MOMENTUM, "beta2", "eps", *_DECAY)
_FXTS_RANGES = {"p1": Interval(2, math.inf, "()"), "p2": Interval(1, 2, "()")}
_force_rule = partial(Rule, sign_size=_force_sign_size, finite_time=True)
_sign_rule = partial(Rule, sign_size=_unit_sign_size)

RULES = {
    entry.name: entry
    for entry in (
        _force_rule("eft", eft, (), _FORCE),
        _force_rule("eftom", eftom, ("momentum",), _FORCE + _MOMENTUM),
        _force_rule("peftom", peftom, ("momentum",), _FORCE + _MOMENTUM, {"p2": 0.8, "c2": 0.0}),
        _sign_rule("signsgd", signsgd, (), _DECAY, finite_time=True),
        _sign_rule("signum", signum, ("momentum",), _MOMENTUM + _DECAY, finite_time=True),
        Rule("fxts", fxts, ("momentum",), _FORCE + _MOMENTUM, {"p1": 20.0, "p2": 1.98}, fxts_gain, ranges=_FXTS_RANGES),
        Rule("sgd", sgd, (), _DECAY),
        Rule("sgdm", sgdm, ("momentum",), _MOMENTUM + _DECAY),
        Rule("adamw", adamw, ("momentum", "root"), _ADAM),
        Rule(
            "rowadam",
            rowadam,
            ("momentum", "row_root"),
            (*_ADAM, "counts_padding"),
            {"beta2": 0.99, "eps": 1e-12},
            row_state=("row_root",),
        ),
        Rule("adabelief", adabelief, ("momentum", "root"), _ADAM),
        _sign_rule("lion", lion, ("momentum",), ("beta", "beta2", *_DECAY), {"beta": 0.95, "beta2": 0.98}),
        Rule("muon", muon, ("momentum",), (*_MOMENTUM, *_DECAY, "polar_express"), {"lead": 1.0}, matrix=True),
    )
}
REST = "eftom"  # the rule for what a matrix rule doesn't take, unless another is named


def find_rule(name: str | Rule) -> Rule:
    if isinstance(name, Rule):
        return name
    if not isinstance(name, str):
        what = getattr(name, "__name__", type(name).__name__)
        raise TypeError(f"{what} is not a rule. Give a name ({', '.join(RULES)}), or a function decorated with @rule.")
    if name.lower() not in RULES:
        raise ValueError(f"unknown rule {name!r}; choose from {', '.join(RULES)}")
    return RULES[name.lower()]
