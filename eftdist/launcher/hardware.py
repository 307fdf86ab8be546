"""What this machine has to train on."""

import os
import resource
import time
from dataclasses import dataclass, replace

import psutil
import torch

from eftdist.launcher.cards import Card, find_card, recognize
from eftdist.units import counted


@dataclass(frozen=True)
class Machine:
    gpus: int
    name: str
    memory: int  # bytes: of the smallest card, or of the host
    bf16: bool  # in hardware, on every card
    cores: int
    peak_flops: float | None  # of one card, in bf16
    host_memory: int = 0  # bytes; 0 where it is not known
    fp32_flops: float | None = None
    memory_bandwidth: float | None = None  # bytes a second, of one card
    uuids: tuple[str, ...] = ()  # of the cards

    def peak(self, precision: str) -> float | None:
        """FLOP/s of one card in a run's precision, where that is known."""
        return self.fp32_flops if precision == "fp32" else self.peak_flops


def _with_data_sheet(machine: Machine, card: Card) -> Machine:
    return replace(
        machine,
        peak_flops=card.bf16_tflops and card.bf16_tflops * 1e12,
        fp32_flops=card.fp32_tflops * 1e12,
        memory_bandwidth=card.bandwidth_gb * 1e9,
    )


def probe() -> Machine:
    cores, host_memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total
    if not torch.cuda.is_available():
        return Machine(0, f"CPU, {counted(cores, 'core')}", host_memory, False, cores, None, host_memory)
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    name = " + ".join(dict.fromkeys(card.name for card in cards))  # cards of several kinds have no one peak
    memory, bf16 = min(card.total_memory for card in cards), all(card.major >= 8 for card in cards)
    uuids = tuple(str(card.uuid) for card in cards)
    machine = Machine(len(cards), name, memory, bf16, cores, None, host_memory, uuids=uuids)
    known = recognize(name)
    return _with_data_sheet(machine, known) if known else machine


def machine_with(short_name: str, gpus: int = 1) -> Machine:
    """For planning: a machine that is not at hand, with cards such as `rtx4090`. Its host's memory is not known."""
    card, cores = find_card(short_name), len(os.sched_getaffinity(0))
    machine = Machine(gpus, card.name, card.memory_gb * 10**9, card.bf16_tflops is not None, cores, None)
    return _with_data_sheet(machine, card)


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
