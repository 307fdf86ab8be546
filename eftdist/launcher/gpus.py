"""The data sheets of common GPUs, for estimates and MFU."""

import re
from dataclasses import dataclass

from eftdist.errors import unknown


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_gib: float  # a "24 GB" GPU has 24 GiB. GDDR memory with ECC on by default gives up a sixteenth
    bandwidth_gb: int  # memory bandwidth, in GB/s
    bf16_tflops: float | None  # dense, with fp32 accumulation. None: it has no bf16
    fp32_tflops: float  # without TF32
    reported_as: str = ""  # a pattern for the driver's name, where that is not `name`
    nvlink_gb: int | None = None  # GB/s each way to the node's other GPUs. None: they talk over PCIe


GPUS = {
    "gtx1660": Gpu("GTX 1660", 6, 192, None, 5.0),
    "rtx2060": Gpu("RTX 2060", 6, 336, None, 6.5),
    "rtx2060super": Gpu("RTX 2060 SUPER", 8, 448, None, 7.2),
    "rtx2070": Gpu("RTX 2070", 8, 448, None, 7.5),
    "rtx2070super": Gpu("RTX 2070 SUPER", 8, 448, None, 9.1),
    "rtx2080": Gpu("RTX 2080", 8, 448, None, 10.1),
    "rtx2080super": Gpu("RTX 2080 SUPER", 8, 496, None, 11.2),
    "rtx2080ti": Gpu("RTX 2080 Ti", 11, 616, None, 13.4),
    "rtx3050": Gpu("RTX 3050", 8, 224, 18.2, 9.1),
    "rtx3060": Gpu("RTX 3060", 12, 360, 25.5, 12.7),
    "rtx3060ti": Gpu("RTX 3060 Ti", 8, 448, 32.4, 16.2),
    "rtx3070": Gpu("RTX 3070", 8, 448, 40.6, 20.3),
    "rtx3070ti": Gpu("RTX 3070 Ti", 8, 608, 43.4, 21.7),
    "rtx3080": Gpu("RTX 3080", 10, 760, 59.5, 29.8),
    "rtx3080ti": Gpu("RTX 3080 Ti", 12, 912, 68.2, 34.1),
    "rtx3090": Gpu("RTX 3090", 24, 936, 71, 35.6),
    "rtx3090ti": Gpu("RTX 3090 Ti", 24, 1008, 80.0, 40.0),
    "rtx4060": Gpu("RTX 4060", 8, 272, 30.2, 15.1),
    "rtx4060ti": Gpu("RTX 4060 Ti", 8, 288, 44.2, 22.1),
    "rtx4060ti16gb": Gpu("RTX 4060 Ti 16GB", 16, 288, 44.2, 22.1),
    "rtx4070": Gpu("RTX 4070", 12, 504, 58.3, 29.1),
    "rtx4070super": Gpu("RTX 4070 SUPER", 12, 504, 71.0, 35.5),
    "rtx4070ti": Gpu("RTX 4070 Ti", 12, 504, 80.2, 40.1),
    "rtx4070tisuper": Gpu("RTX 4070 Ti SUPER", 16, 672, 88.2, 44.1),
    "rtx4080": Gpu("RTX 4080", 16, 717, 97.5, 48.7),
    "rtx4080super": Gpu("RTX 4080 SUPER", 16, 736, 104.4, 52.2),
    "rtx4090": Gpu("RTX 4090", 24, 1008, 165, 82.6),
    "rtx5060": Gpu("RTX 5060", 8, 448, 38.4, 19.2),
    "rtx5060ti": Gpu("RTX 5060 Ti", 8, 448, 47.4, 23.7),
    "rtx5060ti16gb": Gpu("RTX 5060 Ti 16GB", 16, 448, 47.4, 23.7),
    "rtx5070": Gpu("RTX 5070", 12, 672, 61.7, 30.9),
    "rtx5070ti": Gpu("RTX 5070 Ti", 16, 896, 87.9, 43.9),
    "rtx5080": Gpu("RTX 5080", 16, 960, 112.6, 56.3),
    "rtx5090": Gpu("RTX 5090", 32, 1792, 209.5, 104.8),
    "rtxa4000": Gpu("RTX A4000", 16, 448, 76.7, 19.2),
    "rtxa5000": Gpu("RTX A5000", 24, 768, 111.1, 27.8),
    "rtxa6000": Gpu("RTX A6000", 48, 768, 154.8, 38.7),
    "t4": Gpu("T4", 15, 320, None, 8.1),
    "l4": Gpu("L4", 22.5, 300, 121, 30.3),
    "a10": Gpu("A10", 22.5, 600, 125, 31.2),
    "a40": Gpu("A40", 45, 696, 149.7, 37.4),
    "l40": Gpu("L40", 45, 864, 181, 90.5),
    "l40s": Gpu("L40S", 45, 864, 362, 91.6),
    "a100pcie40gb": Gpu("A100 40GB PCIe", 40, 1555, 312, 19.5, "A100-PCIE-40GB"),
    "a10040gb": Gpu("A100 40GB", 40, 1555, 312, 19.5, "A100-SXM4-40GB", nvlink_gb=300),
    "a100pcie": Gpu("A100 80GB PCIe", 80, 1935, 312, 19.5),
    "a100": Gpu("A100 80GB", 80, 2039, 312, 19.5, "A100-SXM4-80GB", nvlink_gb=300),
    "h100pcie": Gpu("H100 PCIe", 80, 2000, 756, 51),
    "h100nvl": Gpu("H100 NVL", 94, 3900, 835, 60),
    "h100": Gpu("H100", 80, 3350, 989, 67, "H100( 80GB HBM3)?", nvlink_gb=450),
    "h200nvl": Gpu("H200 NVL", 141, 4800, 835, 60),
    "h200": Gpu("H200", 141, 4800, 989, 67, nvlink_gb=450),
    "b200": Gpu("B200", 180, 7700, 2250, 75, nvlink_gb=900),
}


def find_gpu(short_name: str) -> Gpu:
    """Accepts names as users type them, such as `rtx4090`, `RTX 4090`, `4090` or `a100-40gb`."""
    key = re.sub(r"nvidia|geforce|tesla|[\s_-]", "", short_name.lower())
    gpu = GPUS.get(key) or GPUS.get(f"rtx{key}")
    if not gpu:
        raise unknown("GPU", short_name, GPUS)
    return gpu


def recognize(reported: str) -> Gpu | None:
    """Matches the driver's whole name, since a laptop chip or a MIG slice only adds words to the full GPU's."""
    name = re.sub(r"^(NVIDIA |GeForce |Tesla )+", "", reported)
    return next((gpu for gpu in GPUS.values() if re.fullmatch(gpu.reported_as or gpu.name, name)), None)
