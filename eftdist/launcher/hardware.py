"""What this machine has to train on."""

import functools
import os
import re
import resource
import shutil
import subprocess
import time
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch

from eftdist.errors import BadInput
from eftdist.launcher.gpus import Gpu, find_gpu, recognize
from eftdist.optim.fusion import has_bf16, why_cannot_compile
from eftdist.units import counted

NVIDIA_SMI_SECONDS = 20.0  # a driver that has crashed never answers
_TIMED_OUT = 124  # the exit code that `timeout` gives
_USE_THE_CPU = 'To use the CPU on purpose, set CUDA_VISIBLE_DEVICES="".'


@dataclass(frozen=True)
class Machine:
    gpus: int
    name: str
    memory: int  # bytes: the least that any GPU has free, or all of the host's
    bf16: bool  # in hardware: on every GPU, or else on the CPU
    cores: int
    peak_flops: float | None  # of one GPU, in bf16
    host_memory: int | None = None  # bytes; None for an imagined machine
    fp32_flops: float | None = None
    memory_bandwidth: float | None = None  # bytes a second, of one GPU
    uuids: tuple[str, ...] = ()  # of the GPUs
    nvlink_rate: float | None = None  # bytes a second, each way
    why_cannot_compile: str | None = None  # None where torch.compile should work

    def peak(self, precision: str) -> float | None:
        """Returns one GPU's FLOP/s in a run's precision, where that is known."""
        return self.fp32_flops if precision == "fp32" else self.peak_flops


def with_data_sheet(machine: Machine, gpu: Gpu) -> Machine:
    return replace(
        machine,
        peak_flops=gpu.bf16_tflops and gpu.bf16_tflops * 1e12,
        fp32_flops=gpu.fp32_tflops * 1e12,
        memory_bandwidth=gpu.bandwidth_gb * 1e9,
        nvlink_rate=gpu.nvlink_gb and gpu.nvlink_gb * 1e9,
    )


def nvidia_smi(*arguments: str) -> subprocess.CompletedProcess[str] | None:
    """Runs nvidia-smi, if there is one. It works with any build of torch, and takes none of a GPU's memory."""
    command = ["nvidia-smi", *arguments]
    if not shutil.which(command[0]):
        return None
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True, errors="replace")
    try:
        output, _ = process.communicate(timeout=NVIDIA_SMI_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()  # `subprocess.run` would now wait, and a process that is stuck in the driver cannot die
        return subprocess.CompletedProcess(command, _TIMED_OUT, "")
    return subprocess.CompletedProcess(command, process.returncode, output)


def _ask_driver(fields: str) -> subprocess.CompletedProcess[str] | None:
    return nvidia_smi(f"--query-gpu={fields}", "--format=csv,noheader,nounits")


def _refuse_unusable_gpu() -> None:
    """Without this, a machine whose GPU torch cannot use would train a hundred times slower, on its CPU."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1"):
        return
    answer = _ask_driver("name,driver_version")
    if not answer:
        return
    name, _, driver = answer.stdout.partition("\n")[0].rpartition(", ")
    if answer.returncode == _TIMED_OUT:
        cause = f"the NVIDIA driver did not answer nvidia-smi within {NVIDIA_SMI_SECONDS:g} s. Restart the machine"
    elif "mismatch" in answer.stdout:
        cause = "the NVIDIA driver has been updated since this machine started. Restart the machine"
    elif answer.returncode or not name:  # the tool is installed, and there is no GPU
        return
    elif not torch.version.cuda:
        cause = f"torch {torch.__version__} is a CPU build, and cannot use the {name}. Install a CUDA build of torch"
    elif visible:
        cause = (
            f"torch finds no GPU under CUDA_VISIBLE_DEVICES={visible}. Check that variable, and that driver {driver} "
            f"supports CUDA {torch.version.cuda}"
        )
    else:
        cause = (
            f"torch cannot use the {name}: driver {driver} is probably too old for CUDA {torch.version.cuda}. "
            "Update the driver, or install a build of torch for an older CUDA, as docs/install.md shows"
        )
    raise BadInput(f"{cause}. {_USE_THE_CPU}")


def _refuse_gpu_without_kernels(gpu: Any) -> None:
    """torch only warns of such a GPU, and the run would fail at its first kernel."""
    capability = 10 * gpu.major + gpu.minor
    built = [(kind, int(number)) for kind, number in re.findall(r"(sm|compute)_(\d+)", str(torch.cuda.get_arch_list()))]
    if not built:  # a build for ROCm
        return
    for kind, number in built:
        # Binary code runs on later GPUs of its own generation, and PTX on any later GPU.
        if number <= capability and (kind == "compute" or number // 10 == gpu.major):
            return
    if capability < min(number for _, number in built):
        remedy = "Install torch's build for CUDA 12.6: `rm -r .venv && make install TORCH=cu126` in eftdist's folder"
    else:
        remedy = "Install a build of torch for a newer CUDA, as docs/install.md shows"
    raise BadInput(
        f"torch {torch.__version__} has no kernels for the {gpu.name}, of compute capability {gpu.major}.{gpu.minor}. "
        f"{remedy}. Or choose other GPUs with CUDA_VISIBLE_DEVICES."
    )


def _free_bytes() -> dict[str, int]:
    """Returns each GPU's free memory, by its UUID. A desktop or a game holds some of the total."""
    answer = _ask_driver("uuid,memory.free")
    if not answer:
        return {}
    return {uuid: int(mib) * 2**20 for uuid, mib in re.findall(r"GPU-(\S+), (\d+)", answer.stdout)}


def probe() -> Machine:
    cores, host_memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total
    if not torch.cuda.is_available():
        _refuse_unusable_gpu()
        cpu = torch.device("cpu")
        machine = Machine(0, f"CPU, {counted(cores, 'core')}", host_memory, has_bf16(cpu), cores, None, host_memory)
        return replace(machine, why_cannot_compile=why_cannot_compile(cpu))
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    for gpu in gpus:
        _refuse_gpu_without_kernels(gpu)
    name = " + ".join(dict.fromkeys(gpu.name for gpu in gpus))  # a mix of models has no single peak
    free = _free_bytes()
    memory = min(free.get(str(gpu.uuid), gpu.total_memory) for gpu in gpus)
    bf16 = all(gpu.major >= 8 for gpu in gpus)
    oldest = min(range(len(gpus)), key=lambda index: gpus[index].major)
    machine = replace(
        Machine(len(gpus), name, memory, bf16, cores, None, host_memory),
        uuids=tuple(str(gpu.uuid) for gpu in gpus),
        why_cannot_compile=why_cannot_compile(torch.device("cuda", oldest)),
    )
    known = recognize(name)
    return with_data_sheet(machine, known) if known else machine


def imagined_machine(gpu: Gpu, gpus: int) -> Machine:
    """Returns a machine to plan for. Its host memory is unknown, and it is taken to have a compiler."""
    cores = len(os.sched_getaffinity(0))
    machine = Machine(gpus, gpu.name, int(gpu.memory_gib * 2**30), gpu.bf16_tflops is not None, cores, None)
    return with_data_sheet(machine, gpu)


def machine_with(short_name: str, gpus: int = 1) -> Machine:
    """Imagines a machine with GPUs such as `rtx4090`."""
    return imagined_machine(find_gpu(short_name), gpus)


def machines_with(names: str, gpus: int = 1) -> list[Machine]:
    """Reads `--gpu`: an entry for each kind of node, such as `rtx3090,2xrtx4090`. An entry with no count has `gpus`."""
    machines = []
    for entry in filter(None, map(str.strip, names.split(","))):
        counted_entry = re.fullmatch(r"(\d+)\s*[x×*]\s*(.+)", entry, re.IGNORECASE)
        if not counted_entry:
            machines.append(machine_with(entry, gpus))
            continue
        count, name = counted_entry.groups()
        if len(count) > 3 or not 1 <= int(count) <= 256:
            raise BadInput(f"--gpu {entry}: a node has from 1 to 256 GPUs")
        machines.append(machine_with(name, int(count)))
    if not machines:
        raise BadInput("--gpu needs a name, such as rtx4090, or one for each node, such as rtx3090,2xrtx4090")
    return machines


@functools.cache
def core_flops() -> float:
    """Measures one core's float32 FLOP/s. It uses one thread, since a process that will fork must not start a pool."""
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
