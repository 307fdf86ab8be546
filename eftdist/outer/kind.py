"""What `local` says of itself, beside the other exchanges."""

import math
from dataclasses import replace

from eftdist.comm.codec import PACKED_BYTES
from eftdist.comm.measure import LinkSpeed
from eftdist.outer.schedule import FRAGMENTS, SYNC_EVERY
from eftdist.parallel.base import Cost, ExchangeKind, Sizes
from eftdist.parallel.dense import Dense

TCP_PAYLOAD = 0.94  # of an Ethernet link's nominal rate, with 1,500-byte frames
_LINK_SHARE = 0.75  # of its rate that messages may take: the rest absorbs steps that run faster than measured
_MOST_OFTEN = 8  # steps: on the small model, 4 ends at the same loss for twice the traffic


class Local(ExchangeKind):
    """Describes `--exchange local` to the planner. Within a node a step is `dense`; the outer loop does the rest."""

    name = "local"
    steps_to_match, rounds_lost = 1.1, 10
    synchronous = False

    @classmethod
    def cost(cls, sizes: Sizes) -> Cost:
        on_one_machine = sizes.nodes == 1  # where each rank stands for a node
        nodes, ranks = (sizes.ranks, 1) if on_one_machine else (sizes.nodes, sizes.ranks_per_node)
        inner, shard = Dense.cost(replace(sizes, nodes=1, ranks_per_node=ranks)), sizes.parameters / ranks
        message = sizes.parameters * PACKED_BYTES
        sent = message * (nodes - 1) / (sizes.sync_every or SYNC_EVERY)
        state, copy = inner.state + 8 * shard, sizes.state_bytes * shard  # w is set aside while s is validated
        buffers = inner.buffers + copy + 2 * nodes * message / FRAGMENTS
        return Cost(state, buffers, state + copy, *((sent, 0) if on_one_machine else (inner.in_node, sent)))


def sync_every_for(link: LinkSpeed, parameters: int, nodes: int, step_seconds: float) -> int:
    """The most traffic that hides behind compute: each turn's message arrives before the next turn."""
    seconds = 8 * parameters * PACKED_BYTES * (nodes - 1) / (link.rate * _LINK_SHARE) + FRAGMENTS * link.latency
    return max(_MOST_OFTEN, FRAGMENTS * math.ceil(seconds / step_seconds / FRAGMENTS))
