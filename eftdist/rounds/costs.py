"""What `local` costs and gains, for the planner."""

import math
from collections.abc import Sequence

from eftdist.optim.rules import Rule
from eftdist.parallel.base import Cost, ExchangeKind, Sizes
from eftdist.parallel.codec import PACKED_BYTES
from eftdist.parallel.dense import Dense
from eftdist.parallel.measure import LinkSpeed
from eftdist.parallel.onebit import OneBit
from eftdist.rounds.schedule import FRAGMENTS
from eftdist.units import LinkRates

TCP_PAYLOAD = 0.94  # of an Ethernet link's nominal rate, with 1,500-byte frames
_LINK_SHARE = 0.75  # of its rate that messages may take: the rest absorbs steps that run faster than measured
# Four nodes need 1 + 6.3/√rounds times the tokens of one box. docs/benchmarks.md has the fit.
_EXTRA_TOKENS_A_NODE = 6.3 / 3
GAINS_MEASURED_ON = "two and four nodes, models of 0.1M to 0.6M parameters, and runs of 27 to 195 rounds"
PERIODIC_SNAPSHOTS = 8  # that a coordinator keeps, over all stages
_OWN_COPIES = 4  # of a node's message on its host: as signs and as bytes, for two turns under way


class Local(ExchangeKind):
    """Describes `--exchange local` to the planner. Within a node a step is `dense`; the outer loop does the rest."""

    name = "local"
    synchronous = False

    @classmethod
    def default_lead(cls, rule: Rule) -> float:
        """The other nodes' moves arrive late, as onebit's errors do, and the same look-ahead makes up for it."""
        return OneBit.default_lead(rule)

    @classmethod
    def steps_to_match(cls, sizes: Sizes, steps: int, shares: Sequence[float]) -> float:
        """Unequal nodes count as the fewer equal ones whose mean is as noisy."""
        nodes = sum(shares) ** 2 / sum(share**2 for share in shares) if sizes.nodes > 1 else sizes.ranks
        return 1 + _EXTRA_TOKENS_A_NODE * (nodes - 1) / math.sqrt(steps / sizes.round_steps)

    @classmethod
    def cost(cls, sizes: Sizes) -> Cost:
        inner = Dense.cost(sizes.of_one_node())
        return cls.around(inner, sizes, saves_own_weights=sizes.state_bytes == sizes.weight_bytes)

    @classmethod
    def around(cls, inner: Cost, sizes: Sizes, saves_own_weights: bool) -> Cost:
        """Adds the outer loop to what a node costs by itself. Without master weights, a checkpoint holds w as well."""
        shard, message = sizes.parameters / sizes.of_one_node().ranks, sizes.parameters * PACKED_BYTES
        outer, sent = 4 * shard * (1 + sizes.outer_momentum), message / sizes.round_steps
        saved = inner.saved + outer + saves_own_weights * sizes.state_bytes * shard
        # Only bf16 weights that have no master need a copy to wait in, while the model shows s.
        host = 2 * shard * (sizes.state_bytes == 2)
        if sizes.nodes == 1:  # each rank sends to all the others
            host += (_OWN_COPIES + 2 * sizes.ranks) * message / sizes.fragments
            return inner._replace(saved=saved, in_node=sent * (sizes.ranks - 1), outer=outer, host=host)
        host += (_OWN_COPIES + 2 * downloads(sizes.nodes)) * message / sizes.fragments
        return inner._replace(saved=saved, between_nodes=sent, outer=outer, host=host)


def coordinator_bytes(parameters: int, has_momentum: bool) -> int:
    """Returns the most that a coordinator's folder holds in one stage. In copies of the shared state, that is 1.25 for
    the newest, 1.5 for turns, the periodic snapshots, and four more: a recent one, one that is being written, and those
    before the decay and at the end. The mean's residual is a further copy of the weights."""
    copies = 1.25 + 1.5 + PERIODIC_SNAPSHOTS + 4
    return round(4 * parameters * (copies * (1 + has_momentum) + 1))


def downloads(nodes: int) -> int:
    """Returns the messages that a node gets in a turn: the others' own, or the two that the coordinator merges."""
    return min(max(nodes - 1, 1), 2)


def relayed_rate(link: LinkRates, nodes: int, hosts_coordinator: bool) -> float:
    """Returns the bits a second of its own messages that a node's link keeps up with. A node uploads each message once,
    but the link of one that hosts the coordinator carries all the other nodes' traffic."""
    others = max(nodes - 1, 1)
    up, down = (others * downloads(nodes), others) if hosts_coordinator else (1, downloads(nodes))
    return TCP_PAYLOAD * min(link.up / up, link.down / down)


def shortest_round(answer_seconds: float, step_seconds: float, fragments: int = FRAGMENTS) -> int:
    """Returns the fewest steps a round in which each turn's answer arrives before the next turn begins."""
    steps = max(1, math.ceil(fragments * answer_seconds / _LINK_SHARE / step_seconds))
    # With a whole number of steps between turns, every answer has the same time.
    return steps if steps <= fragments else fragments * math.ceil(steps / fragments)


def sync_every_for(link: LinkSpeed, parameters: int, nodes: int, step_seconds: float) -> int:
    """Returns the shortest round for a link that carries each message to `nodes` − 1 receivers."""
    message_bits = 8 * parameters * PACKED_BYTES / FRAGMENTS
    return shortest_round(message_bits * (nodes - 1) / link.rate + link.latency, step_seconds)
