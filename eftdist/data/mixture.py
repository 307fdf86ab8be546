"""How many rows each source of a mixture gives."""

import heapq
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from eftdist.errors import BadInput
from eftdist.units import counted


def lowest_terms(weights: Sequence[float] | None, sources: int) -> list[int]:
    """Reduces weights to the smallest integers, so that 3,1 and 0.75,0.25 are one mixture. None means equal weights."""
    weights = [1] * sources if weights is None else weights
    if len(weights) != sources:
        raise BadInput(f"--mix has {counted(len(weights), 'weight')}, and --data has {counted(sources, 'source')}")
    if not all(0 < weight < math.inf for weight in weights):
        raise BadInput("each weight in --mix must be above 0. To drop a source, leave it out of --data.")
    fractions = [Fraction(str(weight)) for weight in weights]
    whole = [int(each * math.lcm(*(other.denominator for other in fractions))) for each in fractions]
    return [each // math.gcd(*whole) for each in whole]


def rows_by_source(weights: Sequence[int], rows: int) -> list[int]:
    """Counts how many of the first `rows` rows each source gives.

    The sources are the leaves of Huffman's tree, and each node splits its rows between its two children to the nearest
    row. So a count never falls as `rows` grows, and is within one row of its share for up to three sources, and within
    two for any number: a node's error reaches a leaf scaled by the leaf's part of it, and those parts fall fast.
    """
    nodes: list[tuple[int, int, Any]] = [(weight, index, ()) for index, weight in enumerate(weights)]
    heapq.heapify(nodes)
    while len(nodes) > 1:
        light, heavy = heapq.heappop(nodes), heapq.heappop(nodes)
        heapq.heappush(nodes, (light[0] + heavy[0], light[1], (light, heavy)))
    counts, pending = [0] * len(weights), [(nodes[0], rows)]
    while pending:
        (weight, index, children), count = pending.pop()
        if children:
            to_light = (2 * count * children[0][0] + weight) // (2 * weight)
            pending += zip(children, (to_light, count - to_light), strict=True)
        else:
            counts[index] = count
    return counts
