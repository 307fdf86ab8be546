"""What a plan costs in memory, on disk and on the wire, worked out before the run starts."""

import math
from typing import NamedTuple

import torch

from eftdist.parallel.base import Cost
from eftdist.parallel.dense import Dense
from eftdist.run.engines.kinds import engine_class
from eftdist.run.node_plan import Plan

_CUDA_BUILD_BYTES = 0.35e9 if torch.version.cuda else 0  # such a build loads CUDA's libraries even with no GPU
_RUNTIME_BYTES = {"cpu": 0.55e9 + _CUDA_BUILD_BYTES, "cuda": 0.1e9}  # Python and libraries; cuBLAS's workspaces
_HOST_RUNTIME_BYTES = 2e9  # of a rank on a GPU, with CUDA's libraries
_USABLE = 0.8  # of the memory: the rest is for fragmentation and the CUDA context
# A few minutes' work for a rank, which is what compiling needs to pay for itself.
_COMPILE_FROM_FLOPS = {"cpu": 3e13, "cuda": 1e16}
LONG_BUDGET = 600  # seconds. From here on, a budget repays both compiling and trial steps


class _Offloaded(NamedTuple):
    """A rank's offloaded bytes."""

    in_memory: float  # of the host
    mapped: float  # from files in --offload-dir


def cost(plan: Plan) -> Cost:
    return engine_class(plan.settings).cost(plan)


def dense_cost(plan: Plan) -> Cost:
    return Dense.cost(plan.sizes)


def rank_bytes(plan: Plan, each: Cost) -> int:
    """Returns the bytes that one rank sends in a step."""
    return round(each.in_node + each.between_nodes / plan.sizes.ranks_per_node)


def node_bytes(plan: Plan) -> float:
    """Returns the bytes that this node sends to the others in a step."""
    sent = cost(plan).between_nodes
    if plan.sizes.nodes == plan.nodes:
        return sent
    return sent * plan.local_ranks * (plan.ranks - plan.local_ranks) / (plan.ranks - 1)  # each rank sends by itself


def _offloaded(plan: Plan) -> _Offloaded:
    footprint = engine_class(plan.settings).footprint(plan)
    mappable = footprint.mappable
    if plan.offloads("outer"):
        mappable += cost(plan).outer
    if plan.settings.offload_dir:
        return _Offloaded(footprint.host, mappable)
    return _Offloaded(footprint.host + mappable, 0)


def memory(plan: Plan) -> dict[str, float]:
    """Returns a rank's peak on its device, by what it is for. On a CPU, that includes what it offloads to memory."""
    footprint, exchange = engine_class(plan.settings).footprint(plan), cost(plan)
    parts = footprint.resident | {"shared weights": 0 if plan.offloads("outer") else exchange.outer}
    passing = dict(footprint.passing)
    if plan.cuda_graphs:  # a graph's memory pool serves nothing else
        parts["activations"] = passing.pop("activations")
    # The activations are freed before the update, and the update's temporaries before a turn.
    largest = max(passing, key=passing.__getitem__)
    parts[largest] = passing[largest]
    if not plan.machine.gpus:
        parts |= {"offloaded": _offloaded(plan).in_memory, "messages": exchange.host}
    return parts | {"runtime": _RUNTIME_BYTES[plan.device_type]}


def total_memory(plan: Plan) -> float:
    return sum(memory(plan).values())


def memory_budget(plan: Plan) -> float:
    return _USABLE * plan.machine.memory / math.ceil(plan.local_ranks / max(plan.machine.gpus, 1))


def fits(plan: Plan) -> bool:
    """Returns whether a rank fits its device. More offloading cannot help a host that is too small."""
    return total_memory(plan) <= memory_budget(plan)


def host_bytes(plan: Plan) -> float:
    """Returns a node's peak of host memory, without what is mapped from files."""
    if not plan.machine.gpus:
        return plan.local_ranks * total_memory(plan)
    return plan.local_ranks * (_HOST_RUNTIME_BYTES + _offloaded(plan).in_memory + cost(plan).host)


def host_fits(plan: Plan) -> bool:
    """An imagined machine's host memory is not known, and is taken to suffice."""
    host_memory = plan.machine.host_memory
    return host_memory is None or host_bytes(plan) <= host_memory


def fits_node(plan: Plan) -> bool:
    return fits(plan) and host_fits(plan)


def mapped_bytes(plan: Plan) -> float:
    """Returns the bytes that a node keeps in --offload-dir."""
    return plan.local_ranks * _offloaded(plan).mapped


def checkpoint_bytes(plan: Plan) -> float:
    """Returns the bytes that one node writes for a checkpoint."""
    return plan.model.parameters * plan.weight_bytes + plan.local_ranks * cost(plan).saved


def should_compile(plan: Plan) -> bool:
    """Returns whether the user has asked to compile, or else whether the run is long enough to repay compiling."""
    if plan.settings.compile is not None:
        return plan.settings.compile
    if plan.settings.budget:
        return plan.settings.budget >= LONG_BUDGET
    return plan.model.flops_per_token * plan.tokens / plan.ranks >= _COMPILE_FROM_FLOPS[plan.device_type]


def wants_compiling(plan: Plan) -> bool:
    """Returns this node's vote: the run should compile, and this machine can."""
    return should_compile(plan) and not plan.machine.why_cannot_compile


def compiling(plan: Plan) -> str:
    if not plan.compiled:
        return "not compiled"
    return "compiled" if plan.model.fast else "only the update compiled"
