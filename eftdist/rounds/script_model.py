"""Describes the model of a user's own script to a project, and names the tensor by which two nodes' models differ."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import torch
from torch import Tensor

from eftdist.parallel.ownership import blocks_in
from eftdist.rounds.net import protocol as p
from eftdist.rounds.weights import is_sharded


class TensorFacts(msgspec.Struct):
    shape: list[int]
    dtype: str
    checksum: int | None  # of a parameter that is not trained


def _checksum(param: Any) -> int:
    whole = param.detach().full_tensor() if is_sharded(param) else param.detach()
    return zlib.crc32(whole.reshape(-1).view(torch.uint8).cpu().numpy().data)


def facts_of(named: Mapping[str, Tensor], trained: Sequence[Tensor]) -> dict[str, TensorFacts]:
    """The trained parameters come first, in the order of their blocks. Every rank of a node must call it."""
    names = {id(param): name for name, param in named.items()}
    facts = {names[id(param)]: TensorFacts(list(param.shape), str(param.dtype), None) for param in trained}
    for name, param in named.items():
        if name not in facts:
            facts[name] = TensorFacts(list(param.shape), str(param.dtype), _checksum(param))
    return facts


def facts_in(run: p.Run) -> dict[str, TensorFacts]:
    return msgspec.msgpack.decode(run.recipe, type=dict[str, TensorFacts])


def trained_parameters(facts: Mapping[str, TensorFacts]) -> list[p.Parameter]:
    parameters, block = [], 0
    for name, each in facts.items():
        if each.checksum is None:
            parameters.append(p.Parameter(name, each.shape, block))
            block += blocks_in(torch.Size(each.shape).numel())
    return parameters


def _difference(name: str, ours: TensorFacts, theirs: TensorFacts) -> str | None:
    if ours.shape != theirs.shape:
        return f"`{name}` has the shape {ours.shape} here, and {theirs.shape} in the project"
    if ours.dtype != theirs.dtype:
        return f"`{name}` is {ours.dtype} here, and {theirs.dtype} in the project"
    if (ours.checksum is None) != (theirs.checksum is None):
        return f"`{name}` is {'trained' if ours.checksum is None else 'frozen'} here, and not in the project"
    if ours.checksum != theirs.checksum:
        return f"the frozen `{name}` has other values here. Load the same base model, or seed it alike"
    return None


def difference(ours: Mapping[str, TensorFacts], theirs: Mapping[str, TensorFacts]) -> str:
    for name in (*theirs, *ours):
        if name not in ours:
            return f"this node lacks `{name}`"
        if name not in theirs:
            return f"the project lacks `{name}`"
        found = _difference(name, ours[name], theirs[name])
        if found:
            return found
    moved = next(name for name, other in zip(ours, theirs, strict=True) if name != other)
    return f"the optimizer has `{moved}` at another place among its parameters"
