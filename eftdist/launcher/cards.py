"""Common cards' nominal figures. They serve estimates and MFU, and have not been checked against the cards."""

import re
from dataclasses import dataclass

from eftdist.errors import unknown


@dataclass(frozen=True)
class Card:
    name: str
    memory_gb: int
    bandwidth_gb: int  # of its memory, a second
    bf16_tflops: float | None  # dense, with fp32 accumulation. None: it has no bf16
    fp32_tflops: float  # without TF32
    reported_as: str = ""  # a pattern for the driver's name, where that is not `name`


CARDS = {
    "rtx3060": Card("RTX 3060", 12, 360, 25.5, 12.7),
    "rtx3070": Card("RTX 3070", 8, 448, 40.6, 20.3),
    "rtx3080": Card("RTX 3080", 10, 760, 59.5, 29.8),
    "rtx3090": Card("RTX 3090", 24, 936, 71, 35.6),
    "rtx4060": Card("RTX 4060", 8, 272, 30.2, 15.1),
    "rtx4070": Card("RTX 4070", 12, 504, 58.3, 29.1),
    "rtx4070ti": Card("RTX 4070 Ti", 12, 504, 80.2, 40.1),
    "rtx4080": Card("RTX 4080", 16, 717, 97.5, 48.7),
    "rtx4090": Card("RTX 4090", 24, 1008, 165, 82.6),
    "rtx5070": Card("RTX 5070", 12, 672, 61.7, 30.9),
    "rtx5070ti": Card("RTX 5070 Ti", 16, 896, 87.9, 43.9),
    "rtx5080": Card("RTX 5080", 16, 960, 112.6, 56.3),
    "rtx5090": Card("RTX 5090", 32, 1792, 209.5, 104.8),
    "rtxa6000": Card("RTX A6000", 48, 768, 154.8, 38.7),
    "t4": Card("T4", 16, 320, None, 8.1),
    "l4": Card("L4", 24, 300, 121, 30.3),
    "a10": Card("A10", 24, 600, 125, 31.2),
    "a40": Card("A40", 48, 696, 149.7, 37.4),
    "l40s": Card("L40S", 48, 864, 362, 91.6),
    "a10040gb": Card("A100 40GB", 40, 1555, 312, 19.5, "A100-(SXM4|PCIE)-40GB"),
    "a100pcie": Card("A100 80GB PCIe", 80, 1935, 312, 19.5),
    "a100": Card("A100 80GB", 80, 2039, 312, 19.5, "A100-SXM4-80GB"),
    "h100pcie": Card("H100 PCIe", 80, 2000, 756, 51),
    "h100nvl": Card("H100 NVL", 94, 3900, 835, 60),
    "h100": Card("H100", 80, 3350, 989, 67, "H100( 80GB HBM3)?"),
    "h200nvl": Card("H200 NVL", 141, 4800, 835, 60),
    "h200": Card("H200", 141, 4800, 989, 67),
    "b200": Card("B200", 180, 7700, 2250, 75),
}


def find_card(short_name: str) -> Card:
    """By a name that a user types: `rtx4090`, `RTX 4090`, `4090` and `a100-40gb` all do."""
    key = re.sub(r"nvidia|geforce|tesla|[\s_-]", "", short_name.lower())
    if card := CARDS.get(key) or CARDS.get(f"rtx{key}"):
        return card
    raise unknown("GPU", short_name, CARDS)


def recognize(reported: str) -> Card | None:
    """The driver's whole name must match: a laptop's chip and a MIG slice only add words to their big sibling's."""
    name = re.sub(r"^(NVIDIA |GeForce |Tesla )+", "", reported)
    return next((card for card in CARDS.values() if re.fullmatch(card.reported_as or card.name, name)), None)
