"""Projects a step's time to other sizes and links, from measured compute and link rates."""

from dataclasses import dataclass

from eftdist.plan.forecast import waiting


def link_bytes(parameters: int, bytes_both_ways: float, nodes: int) -> float:
    """Returns the bytes that a node sends in a step. Its ranks sum their gradients first, so more add none."""
    return parameters * bytes_both_ways * (nodes - 1) / nodes


@dataclass(frozen=True)
class Calibration:
    """The rates of one measured run."""

    seconds_per_flop: float  # on a rank, with the update and the codec counted in
    bytes_both_ways: float  # per parameter
    link_efficiency: float  # payload over the nominal rate
    synchronous: bool = True  # if not, each node sends all its bytes to every other while it computes

    def step(self, parameters: int, flops_per_rank: float, nodes: int, bit_rate: float) -> tuple[float, float]:
        """Returns the seconds of compute and of waiting. It ignores latency, stragglers and traffic within a node."""
        compute = self.seconds_per_flop * flops_per_rank
        transfer = 8 * link_bytes(parameters, self.bytes_both_ways, nodes) / (bit_rate * self.link_efficiency)
        return compute, waiting(transfer, compute) if self.synchronous else max(0.0, transfer * nodes / 2 - compute)
