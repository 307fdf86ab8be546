"""The one formula for how long a step takes. `--dry-run`, `--budget` and `scale` all use it.

A run is a list of plans, one for each node. They share their settings, and may differ in their machines.
docs/planning.md says where the constants come from.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from eftdist.launcher import hardware
from eftdist.launcher.gpus import GPUS
from eftdist.launcher.hardware import Machine
from eftdist.models.spec import Role
from eftdist.parallel.codec import PACKED_BYTES
from eftdist.parallel.measure import LinkSpeed
from eftdist.parallel.split import row_counts
from eftdist.rounds.costs import TCP_PAYLOAD, relayed_rate, sync_every_for
from eftdist.run.config.exchanges import EXCHANGES
from eftdist.run.config.rule_files import load_rule
from eftdist.run.config.settings import AUTO
from eftdist.run.engines.kinds import engine_class
from eftdist.run.node_plan import Plan, distinct, each_node
from eftdist.run.plan import estimates
from eftdist.units import LinkRates

STAND_IN = GPUS["rtx3060"]  # for a GPU with no data sheet, until a trial has measured it

# The share of the peak that matrix products reach. A GeForce GPU's bf16 peak is only twice its fp32 peak, and products
# come close to that. The far higher peak of a data-centre GPU is held back by its power and its memory.
_GEFORCE_PRODUCT_USE = 0.9
_DATA_CENTRE_PRODUCT_USE = 0.55
_FP32_PRODUCT_USE = 0.7
_MOST_GEFORCE_RATIO = 2.1  # of the bf16 peak to the fp32 peak
_BANDWIDTH_USE = 0.8  # of a GPU's memory, and of NVLink
_CPU_PRODUCT_USE = 0.9  # of the rate that `core_flops` measures
_CPU_FLOPS_A_BYTE = 12  # a core computes this many FLOPs in the time that it reads or writes a byte

# How many values the element-wise kernels read and write for a token, in forward and backward together.
_BLOCK_TRAFFIC = 70  # in each block, times the hidden size
_HEAD_TRAFFIC = 5  # times the vocabulary
_EAGER_TRAFFIC = 3  # as a factor, where those kernels are not fused

# The host's seconds to launch kernels. A GPU that has less work than this waits for its host.
_COMPILED_BLOCK_SECONDS = 1e-3  # for each micro-batch
_EAGER_BLOCK_SECONDS = 2.5e-3
_BUCKET_SECONDS = 1.5e-3  # to exchange and update one bucket

_PCIE_RATE = 10e9  # bytes a second between a node's GPUs
_OFFLOAD_RATE = 12e9  # bytes a second between a GPU and its host, with no credit for copies that overlap
_MAPPED_RATE = 1e9  # the same for a node's --offload-dir, if nothing stays in the page cache: an NVMe disk's
_HOST_UPDATE_RATE = 5e8  # parameters a second that a node's cores update, under ZeRO's offloading
_OVERLAP = 0.5  # of a rank's computing, the part during which gradients can travel: backward, less its first bucket
_LAST_BUCKET = 1 / 8  # of the gradient: it is ready only when backward ends
_REBALANCINGS = 4  # as in a run, since a part of each node's step does not shrink with its rows


class StepTime(NamedTuple):
    """A step's seconds on the slowest node."""

    seconds: float
    working: float  # of `seconds`; the rest is spent waiting for other ranks' messages
    offloading: float  # of `working`


class _Rates(NamedTuple):
    """What one rank gets done in a second."""

    flops: float  # in matrix products
    memory_bytes: float  # read or written by element-wise kernels


def is_guessed(machine: Machine) -> bool:
    """Returns whether the machine's GPUs have no data sheet, so that `STAND_IN` takes their place."""
    return bool(machine.gpus) and not machine.memory_bandwidth


def _rates(plan: Plan) -> _Rates:
    machine = plan.machine
    if not machine.gpus:
        flops = hardware.core_flops() * machine.cores / plan.local_ranks
        return _Rates(_CPU_PRODUCT_USE * flops, flops / _CPU_FLOPS_A_BYTE)
    if is_guessed(machine):
        machine = hardware.with_data_sheet(machine, STAND_IN)
    assert machine.fp32_flops and machine.memory_bandwidth
    if plan.settings.precision == "fp32" or not machine.peak_flops:
        flops = _FP32_PRODUCT_USE * machine.fp32_flops
    elif machine.peak_flops <= _MOST_GEFORCE_RATIO * machine.fp32_flops:
        flops = _GEFORCE_PRODUCT_USE * machine.peak_flops
    else:
        flops = _DATA_CENTRE_PRODUCT_USE * machine.peak_flops
    ranks_a_gpu = math.ceil(plan.local_ranks / machine.gpus)
    return _Rates(flops / ranks_a_gpu, _BANDWIDTH_USE * machine.memory_bandwidth / ranks_a_gpu)


def _has_compiled_blocks(plan: Plan) -> bool:
    """ZeRO, and an architecture with no fast path, take transformers' own forward pass."""
    return plan.compiled and plan.model.fast and not plan.settings.zero_stage


def _token_seconds(plan: Plan) -> float:
    """Returns the device's seconds for one token's forward and backward passes."""
    model, rates = plan.model, _rates(plan)
    in_blocks = _BLOCK_TRAFFIC * model.hidden_size * model.config.num_hidden_layers
    if plan.recompute:
        in_blocks *= 4 / 3
    traffic = (in_blocks + _HEAD_TRAFFIC * model.vocabulary) * plan.weight_bytes
    if not _has_compiled_blocks(plan):
        traffic *= _EAGER_TRAFFIC
    return plan.flops_per_token / rates.flops + traffic / rates.memory_bytes


def _update_seconds(plan: Plan) -> float:
    """Returns the device's seconds for the optimizer's update, and for encoding the exchange's messages."""
    model, rates, exchange = plan.model, _rates(plan), EXCHANGES[plan.settings.exchange]
    traffic = 2 * estimates.cost(plan).state + model.parameters * (plan.grad_bytes + plan.weight_bytes)
    if exchange.keeps_residual:
        traffic += 2 * model.parameters * plan.grad_bytes
    if not plan.compiled:
        traffic *= _EAGER_TRAFFIC
    seconds = traffic / rates.memory_bytes
    if load_rule(plan.settings.opt).matrix:
        owners = plan.sizes.ranks if exchange.synchronous else plan.sizes.of_one_node().ranks
        # Newton–Schulz takes five steps of three products, each with the matrix's shorter side.
        seconds += 5 * 5 * model.hidden_size * model.parameters_by_role[Role.HIDDEN] / owners / rates.flops
    return seconds


def _device_seconds(plan: Plan, rows: int) -> float:
    return rows * plan.settings.seq_len * _token_seconds(plan) + _update_seconds(plan)


def _launch_seconds(plan: Plan, rows: int) -> float:
    buckets = math.ceil(plan.model.parameters / plan.sizes.bucket_elements)
    blocks = plan.model.config.num_hidden_layers * math.ceil(rows / plan.micro_batch)
    if not _has_compiled_blocks(plan):
        block_seconds = _EAGER_BLOCK_SECONDS
    elif plan.cuda_graphs:
        block_seconds = 0.0
    else:
        block_seconds = _COMPILED_BLOCK_SECONDS
    return blocks * block_seconds + buckets * _BUCKET_SECONDS


def _offload_seconds(plan: Plan) -> float:
    """A round reads the shared and the master weights to encode them, and then reads and writes them for its step."""
    footprint = engine_class(plan.settings).footprint(plan)
    offloaded_copies = bool(plan.offloads("outer")) + bool(plan.offloads("optimizer"))
    for_rounds = 3 * estimates.cost(plan).outer * offloaded_copies / plan.sizes.round_steps
    rate = _MAPPED_RATE / plan.local_ranks if estimates.mapped_bytes(plan) else _OFFLOAD_RATE
    on_host = plan.local_ranks * footprint.host_updates / _HOST_UPDATE_RATE
    return (2 * footprint.mappable + for_rounds) / rate + footprint.host_traffic / _OFFLOAD_RATE + on_host


def waiting(transfer: float, compute: float) -> float:
    """Returns how long a step waits if its bytes take `transfer` seconds. The all-gather's half overlaps nothing."""
    return transfer / 2 + max(transfer / 2 * _LAST_BUCKET, transfer / 2 - _OVERLAP * compute)


def transfer_behind(waited: float, compute: float) -> float:
    """The inverse of `waiting`."""
    return min(waited * 2 / (1 + _LAST_BUCKET), waited + _OVERLAP * compute)


def node_time(plan: Plan, rows: int) -> StepTime:
    """Returns the time of a step in which each of this node's ranks takes `rows`, without the link to other nodes."""
    device, launching, offloading = _device_seconds(plan, rows), _launch_seconds(plan, rows), _offload_seconds(plan)
    rate = _BANDWIDTH_USE * plan.machine.nvlink_rate if plan.machine.nvlink_rate else _PCIE_RATE
    waited = waiting(estimates.cost(plan).in_node / rate, device)
    # The host launches kernels while the device computes or waits.
    seconds = max(device + waited, launching) + offloading
    working = max(device, launching) + offloading
    return StepTime(seconds / plan.speed_factor, working / plan.speed_factor, offloading / plan.speed_factor)


def busy_share(plan: Plan) -> float:
    """Returns the share of the time for which a rank's rows keep its device busy, while its host launches kernels."""
    return min(1.0, _device_seconds(plan, plan.rows) / _launch_seconds(plan, plan.rows))


def rows_by_machine(plans: list[Plan]) -> dict[Machine, int]:
    """Returns the most rows that a rank of each kind of node takes in a step."""
    settings, kinds = plans[0].settings, distinct(plans)
    ranks = [plan.machine for plan in plans for _ in range(plan.local_ranks)]
    is_even_by_default = EXCHANGES[settings.exchange].synchronous
    follows_speed = settings.share == AUTO or not (settings.share or is_even_by_default)
    rows = {plan.machine: math.ceil(settings.batch_size / len(ranks)) for plan in kinds}
    if len(kinds) == 1 or not follows_speed:
        return rows
    for _ in range(_REBALANCINGS):
        speeds = {plan.machine: rows[plan.machine] / node_time(plan, rows[plan.machine]).seconds for plan in kinds}
        counts = row_counts(tuple(speeds[machine] for machine in ranks), settings.batch_size)
        rows = dict.fromkeys(rows, 1)
        for machine, count in zip(ranks, counts, strict=True):
            rows[machine] = max(rows[machine], count)
    return rows


def _slowest(plans: list[Plan]) -> StepTime:
    rows = rows_by_machine(plans)
    return max(node_time(plan, rows[plan.machine]) for plan in distinct(plans))


def with_rounds_for(link: LinkRates | None, plans: list[Plan], *, on_server: bool) -> list[Plan]:
    """Under `local`, fills in the `--sync-every` that a run would choose for this link."""
    settings = plans[0].settings
    if link is None or len(plans) == 1 or settings.sync_every or EXCHANGES[settings.exchange].synchronous:
        return plans
    rate = relayed_rate(link, len(plans), hosts_coordinator=not on_server)
    sync_every = sync_every_for(LinkSpeed(rate, 0), plans[0].model.parameters, 2, _slowest(plans).seconds)
    return each_node(plans, lambda plan: plan.with_settings(sync_every=sync_every))


def message_bits(plan: Plan) -> float:
    """Returns the bits that a node sends under `local`, as a mean over its steps."""
    return 8 * plan.model.parameters * PACKED_BYTES / plan.sizes.round_steps


def step_time(plans: list[Plan], link: LinkRates | None = None, *, on_server: bool = False) -> StepTime:
    """`link` is every node's, and None takes it to be fast enough. With `on_server`, the coordinator has a machine of
    its own, whose link keeps up. Otherwise it runs on node 0."""
    plans = with_rounds_for(link, plans, on_server=on_server)
    own = _slowest(plans)
    if link is None or len(plans) == 1:
        return own
    if EXCHANGES[plans[0].settings.exchange].synchronous:
        transfer = 8 * max(map(estimates.node_bytes, distinct(plans))) / (min(link) * TCP_PAYLOAD)
        return own._replace(seconds=own.seconds + waiting(transfer, own.seconds))
    transfer = message_bits(plans[0]) / relayed_rate(link, len(plans), hosts_coordinator=not on_server)
    return own._replace(seconds=max(own.seconds, transfer))  # the messages travel while the nodes compute


def steps_to_match(plans: list[Plan], steps: int) -> float:
    """Returns how many steps a run of this length needs to get as far as one step of `dense` does."""
    settings, rows = plans[0].settings, rows_by_machine(plans)
    shares = [rows[plan.machine] * plan.local_ranks for plan in plans]
    return EXCHANGES[settings.exchange].steps_to_match(plans[0].sizes, steps, shares)


def calibrated(plans: list[Plan], speed_factor: float) -> list[Plan]:
    return each_node(plans, lambda plan: replace(plan, speed_factor=speed_factor))
