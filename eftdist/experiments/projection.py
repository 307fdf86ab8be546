"""A step's time at sizes and on links that were not measured, from a measured rate of compute and of the link."""

from dataclasses import dataclass

from eftdist.plan.forecast import waiting


def link_bytes(parameters: int, bytes_both_ways: float, nodes: int) -> float:
    """What leaves a node in a step. It doesn't grow with the node's ranks, which pool their gradients first."""
    return parameters * bytes_both_ways * (nodes - 1) / nodes


@dataclass(frozen=True)
class Calibration:
    """From one measured run."""

    seconds_per_flop: float  # on a rank, with the update and the codec counted in
    bytes_both_ways: float  # a parameter
    link_efficiency: float  # payload over the nominal rate
    synchronous: bool = True  # else each node sends all its bytes to every other, behind its compute

    def step(self, parameters: int, flops_a_rank: float, nodes: int, bit_rate: float) -> tuple[float, float]:
        """Seconds computing, and waiting. Latency, stragglers and traffic within a node are left out."""
        compute = self.seconds_per_flop * flops_a_rank
        transfer = 8 * link_bytes(parameters, self.bytes_both_ways, nodes) / (bit_rate * self.link_efficiency)
        return compute, waiting(transfer, compute) if self.synchronous else max(0.0, transfer * nodes / 2 - compute)
