"""GPUs as the driver describes them, on a machine that has none."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from eftdist.errors import BadInput
from eftdist.launcher import hardware
from eftdist.launcher.gpus import GPUS
from eftdist.launcher.placement import Placement
from eftdist.launcher.rendezvous import Rendezvous, StoreAddress
from eftdist.launcher.world import World

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


def probe(monkeypatch, *names, capability=(8, 9), kernels=CUDA_13):
    alike = {"total_memory": 2**33, "major": capability[0], "minor": capability[1]}
    gpus = [SimpleNamespace(name=name, uuid=f"id-{index}", **alike) for index, name in enumerate(names)]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
    monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: kernels)
    return hardware.probe()


@pytest.mark.parametrize(
    ("names", "bf16", "fp32"),
    [
        (["NVIDIA A100-SXM4-40GB"] * 2, 312e12, 19.5e12),
        (["NVIDIA H100 80GB HBM3"], 989e12, 67e12),
        (["NVIDIA H100 PCIe"], 756e12, 51e12),
        (["NVIDIA GeForce RTX 4090"], 165e12, 82.6e12),
        (["NVIDIA GeForce RTX 4070 Ti SUPER"], 88.2e12, 44.1e12),
        (["NVIDIA GeForce RTX 5060"], 38.4e12, 19.2e12),
        (["NVIDIA GeForce RTX 2080 Ti"], None, 13.4e12),
        (["Tesla T4"], None, 8.1e12),
        (["NVIDIA RTX A1000"], None, None),
        (["NVIDIA GeForce RTX 4090 Laptop GPU"], None, None),
        (["NVIDIA A100-SXM4-40GB MIG 1g.5gb"], None, None),
        (["NVIDIA GeForce RTX 4090", "NVIDIA GeForce RTX 3060"], None, None),
    ],
)
def test_a_peak_is_the_whole_gpus_in_the_runs_precision(monkeypatch, names, bf16, fp32):
    machine = probe(monkeypatch, *names)
    assert [machine.peak(name) for name in ("bf16", "bf16-pure", "fp32")] == pytest.approx([bf16, bf16, fp32])
    assert len(set(machine.uuids)) == len(names)


def install_nvidia_smi(monkeypatch, folder, answer, code=0):
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\necho '{answer}'\nexit {code}\n")
    (folder / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("answer", "code", "cuda", "cause"),
    [
        ("NVIDIA GeForce RTX 3080, 470.82", 0, "13.0", "RTX 3080: driver 470.82 is probably too old for CUDA 13.0"),
        ("NVIDIA GeForce RTX 3080, 580.10", 0, None, "is a CPU build, and cannot use the NVIDIA GeForce RTX 3080"),
        ("Failed to initialize NVML: Driver/library version mismatch", 18, "13.0", "Restart the machine"),
    ],
)
def test_a_gpu_that_torch_cannot_use_stops_the_run(monkeypatch, tmp_path, answer, code, cuda, cause):
    install_nvidia_smi(monkeypatch, tmp_path, answer, code)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(BadInput, match=f'{cause}.*CUDA_VISIBLE_DEVICES=""'):
        hardware.probe()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert hardware.probe().gpus == 0


@pytest.mark.parametrize(
    ("capability", "kernels", "remedy"),
    [
        ((6, 1), CUDA_13, "TORCH=cu126"),
        ((7, 0), CUDA_13, "TORCH=cu126"),
        ((12, 0), ["sm_50", "sm_60", "sm_90a"], "a newer CUDA"),
    ],
)
def test_a_gpu_that_torch_has_no_kernels_for_is_refused(monkeypatch, capability, kernels, remedy):
    with pytest.raises(BadInput, match=f"no kernels for the GTX.*{remedy}"):
        probe(monkeypatch, "GTX", capability=capability, kernels=kernels)


@pytest.mark.parametrize(
    ("capability", "kernels"), [((7, 5), CUDA_13), ((13, 0), CUDA_13), ((6, 1), ["sm_60"]), ((9, 4), ["gfx942"])]
)
def test_kernels_serve_later_gpus_of_their_generation_and_ptx_serves_all(monkeypatch, capability, kernels):
    assert probe(monkeypatch, "GPU", capability=capability, kernels=kernels).gpus == 1


def test_a_driver_that_never_answers_does_not_hang_the_run(monkeypatch, tmp_path):
    install_nvidia_smi(monkeypatch, tmp_path, "")
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nexec /bin/sleep 600\n")
    monkeypatch.setattr(hardware, "NVIDIA_SMI_SECONDS", 0.1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(BadInput, match="did not answer"):
        hardware.probe()
    assert probe(monkeypatch, "GPU").memory == 2**33


def test_a_machine_with_the_drivers_tools_and_no_gpu_uses_its_cpu(monkeypatch, tmp_path):
    install_nvidia_smi(monkeypatch, tmp_path, "No devices were found", 6)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert hardware.probe().gpus == 0


def test_a_run_is_sized_by_the_memory_that_a_desktop_leaves(monkeypatch, tmp_path):
    install_nvidia_smi(monkeypatch, tmp_path, "GPU-id-0, 8000\nGPU-id-1, 6500\nGPU-hidden, 100")
    assert probe(monkeypatch, "GPU", "GPU").memory == 6500 * 2**20


def test_a_machine_is_planned_from_a_short_name():
    machine = hardware.machine_with("rtx4090", gpus=2)
    assert (machine.gpus, machine.memory, machine.bf16, machine.memory_bandwidth) == (2, 24 * 2**30, True, 1008e9)
    assert hardware.machine_with("GeForce RTX 4090", 2) == hardware.machine_with("4090", 2) == machine
    assert not hardware.machine_with("t4").bf16 and hardware.machine_with("t4").memory == 15_360 * 2**20
    assert [hardware.machine_with(key).name for key in GPUS] == [gpu.name for gpu in GPUS.values()]
    with pytest.raises(BadInput, match="unknown GPU 'rtx409'"):
        hardware.machine_with("rtx409")


@pytest.mark.parametrize(
    ("nodes", "backend"),
    [
        ([(2, "ab")], "nccl"),
        ([(1, "a"), (1, "b")], "nccl"),
        ([(1, "ab"), (1, "ab")], "gloo"),  # two nodes on one machine, each of which counts enough GPUs
        ([(2, "a")], "gloo"),
        ([(2, "")], "gloo"),
    ],
)
def test_nccl_needs_a_gpu_for_each_rank(nodes, backend):
    server = dist.HashStore()
    places = [(node, local) for node, (ranks, _) in enumerate(nodes) for local in range(ranks)]

    def join(rank):
        (node, local), address = places[rank], StoreAddress("", 0)
        ranks, uuids = nodes[node]
        machine = hardware.Machine(len(uuids), "GPU", 1, True, 1, None, uuids=tuple(uuids))
        rendezvous = Rendezvous(server, rank, len(places), "", address)
        return World(rendezvous, Placement(len(nodes), node, ranks, "", 0), local, machine).backend

    with ThreadPoolExecutor(len(places)) as pool:
        assert set(pool.map(join, range(len(places)))) == {backend}
