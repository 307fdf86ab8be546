"""What this machine has to train on."""

import os
import resource
import time
from dataclasses import dataclass

import psutil
import torch

# Dense bf16 TFLOP/s with fp32 accumulation, from the makers' data sheets. The first name that matches counts.
_PEAK_TFLOPS = {
    "H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989, "B200": 2250, "A100": 312,
    "L40S": 362, "RTX 4090": 165, "RTX 3090": 71,
}  # fmt: skip


@dataclass(frozen=True)
class Machine:
    gpus: int
    name: str
    memory: int  # bytes: of the smallest card, or of the host
    bf16: bool  # in hardware, on every card
    cores: int
    peak_flops: float | None  # of one card
    host_memory: int = 0  # bytes; 0 where it is not known

    def peak(self, precision: str) -> float | None:
        """FLOP/s of one card in a run's precision, where that is known."""
        return self.peak_flops


def probe() -> Machine:
    cores = len(os.sched_getaffinity(0))
    if not torch.cuda.is_available():
        return Machine(
            0, f"CPU, {cores} cores", psutil.virtual_memory().total, False, cores, None, psutil.virtual_memory().total
        )
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    peak = next((tflops * 1e12 for name, tflops in _PEAK_TFLOPS.items() if name in cards[0].name), None)
    bf16 = all(card.major >= 8 for card in cards)
    return Machine(
        len(cards),
        cards[0].name,
        min(card.total_memory for card in cards),
        bf16,
        cores,
        peak,
        psutil.virtual_memory().total,
    )


def core_flops() -> float:
    """One core's measured rate at float32 products. A process that will fork must not start a thread pool."""
    torch.set_num_threads(1)
    x, seconds = torch.ones(512, 512), []
    for _ in range(4):
        start = time.perf_counter()
        x @ x
        seconds.append(time.perf_counter() - start)
    return 2 * 512**3 / min(seconds)


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
