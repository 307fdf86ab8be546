"""The rule that `--opt` names: one of ours, or one in the user's own file."""

import functools
import runpy
from pathlib import Path
from typing import Any

import torch

from eftdist.config.settings import RULE_FILE, Settings
from eftdist.errors import BadInput, gist, unknown
from eftdist.optim.rules import HYPER_NAMES, RULES, Rule


@functools.cache
def load_rule(opt: str) -> Rule:
    match = RULE_FILE.fullmatch(opt)
    if not match:
        if opt not in RULES:
            raise unknown("rule", opt, RULES)
        return RULES[opt]
    path, name = match.groups()
    if not Path(path).is_file():
        raise BadInput(f"{path} is not a file")
    try:
        found = {key: value for key, value in runpy.run_path(path).items() if isinstance(value, Rule)}
        if name not in found:
            raise unknown("rule", name, found) if found else BadInput("no function there is decorated with @rule(...)")
        _try_out(found[name])
    except Exception as error:  # it is the user's code
        kind = "" if isinstance(error, BadInput) else f"{type(error).__name__}: "
        raise BadInput(f"{path}: {kind}{gist(error)}") from error
    return found[name]


def _try_out(rule: Rule) -> None:
    """A rule sees arbitrary slices of the model, so one that looks across elements would depend on the ranks."""
    if "master" in rule.state or not all(isinstance(name, str) for name in rule.state):
        raise BadInput("@rule(...) takes the names of the state tensors, other than 'master'")

    def call(g: torch.Tensor) -> Any:
        return rule.function(g.clone(), *[g.abs() for _ in rule.state], rule.hyper(), torch.tensor(1.0).double())

    g = torch.linspace(-1, 2, 256).view(2, 128)
    whole = call(g)
    if not isinstance(whole, tuple) or [getattr(x, "shape", None) for x in whole] != [g.shape] * (1 + len(rule.state)):
        raise BadInput(f"{rule.name} must return ({', '.join(('u', *rule.state))},), each shaped like the gradient")
    if not torch.allclose(whole[0][:1, :64], call(g[:1, :64])[0], rtol=1e-4, equal_nan=True):
        raise BadInput(f"{rule.name} must work element by element: its result changed with the slice that it was given")


def rule_settings(settings: Settings) -> dict[str, Any]:
    """The keywords for an optimizer."""
    return {name: getattr(settings, name) for name in HYPER_NAMES if getattr(settings, name) is not None}
