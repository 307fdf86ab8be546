"""What all our optimizers share: each parameter group has an update rule, and that rule's settings."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from eftdist.optim.rules import HYPER_NAMES, REST, RULES, Hyper, Rule, find_rule

# torch's names for settings that no rule has. Other unknown keys are left alone, since scripts label their groups.
_TORCH_SETTINGS = ("nesterov", "dampening", "amsgrad", "maximize", "ns_steps", "alpha", "centered")


def with_betas(settings: dict[str, Any], rule: Rule) -> dict[str, Any]:
    """Reads torch's `betas` as `beta` and `beta2`."""
    if "betas" not in settings:
        return settings
    if "beta2" not in rule.reads or settings.keys() & {"beta", "beta2"}:
        raise ValueError(f"{rule.name} cannot take `betas` here. Give `beta`, and `beta2` where the rule has one.")
    beta, beta2 = settings["betas"]
    return {name: value for name, value in settings.items() if name != "betas"} | {"beta": beta, "beta2": beta2}


def _refuse_unread(group: dict[str, Any], rule: Rule) -> None:
    """A matrix rule's group also sets the rule of its vectors."""
    read = rule.reads + (RULES[REST].reads if rule.matrix else ())
    unread = [name for name in group if name in HYPER_NAMES and name not in read]
    unread += [name for name in _TORCH_SETTINGS if group.get(name)]
    if group.get("momentum") is not None and "beta" not in read:
        unread.append("momentum")
    if unread:
        raise ValueError(f"{rule.name} takes no `{unread[0]}` in a parameter group. It takes {', '.join(rule.reads)}.")


class RuleGroups(torch.optim.Optimizer):
    """A group may name a `rule` of its own. It then takes that rule's defaults, under the constructor's settings.

    A matrix rule has no use for vectors, so those in its group form a further group, under EFToM.
    """

    def __init__(self, params: ParamsT, rule: str | Rule, lr: float, settings: dict[str, Any], **more: Any) -> None:
        self._rule = find_rule(rule)
        self._settings = settings = with_betas(settings, self._rule)
        self._group_rules: dict[str, Rule] = {}  # groups hold only names, so that state_dict() is plain data
        self._rule.hyper(**settings)
        cycled = {"momentum": None} if "beta" in self._rule.reads else {}  # torch's cyclic schedulers write β here
        super().__init__(params, {"lr": lr} | self._rule_defaults(self._rule) | cycled | more)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: vars(self)[name] for name in ("_rule", "_settings", "_group_rules")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).setdefault(
            "_settings", {name: self.defaults[name] for name in self._rule.reads if name in self.defaults}
        )
        vars(self).setdefault("_group_rules", {})

    def _rule_defaults(self, rule: Rule) -> dict[str, Any]:
        h = rule.hyper(**{name: value for name, value in self._settings.items() if name in rule.reads})
        return {name: getattr(h, name) for name in rule.reads}

    def rule_of(self, group: dict[str, Any]) -> Rule:
        name = group.get("rule")
        return self._group_rules.get(name) or find_rule(name) if name else self._rule

    def hyper_of(self, group: dict[str, Any]) -> Hyper:
        """Returns the group's hyperparameters. Raises ValueError for one that is out of range."""
        if not isinstance(group["lr"], Tensor) and not 0 <= group["lr"] < math.inf:
            raise ValueError(f"lr must be in [0, ∞), not {group['lr']}")
        rule = self.rule_of(group)
        if "betas" in group:
            raise ValueError(
                "`betas` was set on a parameter group after the optimizer was made. Set `beta` and `beta2`."
            )
        cycled = {"beta": group["momentum"]} if is_cycled(group) and "beta" in rule.reads else {}
        return rule.hyper(**{name: group[name] for name in rule.reads if name in group} | cycled)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        rule = find_rule(param_group.get("rule") or self._rule)
        param_group = with_betas(param_group, rule)
        _refuse_unread(param_group, rule)
        params = [param_group["params"]] if isinstance(param_group["params"], Tensor) else param_group["params"]
        if not rule.matrix:
            self._add_group(param_group, rule)
            return
        matrices, vectors = list[Any](), list[Any]()
        for entry in params:  # a tensor, or its name and the tensor
            (matrices if (entry[1] if isinstance(entry, tuple) else entry).ndim > 1 else vectors).append(entry)
        if matrices or not vectors:
            self._add_group(param_group | {"params": matrices}, rule)
        if vectors:
            self._add_group(param_group | {"params": vectors, "rule": REST}, RULES[REST])

    def _add_group(self, group: dict[str, Any], rule: Rule) -> None:
        if group.get("rule"):
            if self._group_rules.setdefault(rule.name, rule) is not rule:
                raise ValueError(f"two different rules are named {rule.name}")
            group = self._rule_defaults(rule) | group | {"rule": rule.name}
        self._check_group(rule, self.hyper_of(self.defaults | group))
        super().add_param_group(group)

    def _check_group(self, rule: Rule, h: Hyper) -> None:
        """Raises ValueError for a rule that this optimizer cannot run."""


def is_cycled(group: dict[str, Any]) -> bool:
    """Whether a scheduler moves β. A fused kernel holds β as a constant, and would be compiled anew at each step."""
    return group.get("momentum") is not None
