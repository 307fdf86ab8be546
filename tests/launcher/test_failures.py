"""What a node says of failures that only a GPU would cause, acted out by real ranks on a CPU."""

import ctypes
import os
import resource
import signal
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist

from eftdist.errors import Exit
from eftdist.launcher import hardware
from eftdist.launcher.placement import Placement
from eftdist.launcher.rank import Launch
from eftdist.launcher.supervisor import run_node
from eftdist.reporter import Reporter
from eftdist.tools.experiments import network
from tests.harness import REPOSITORY, free_port, needs_namespaces


class Printer(Reporter):
    warn = staticmethod(print)


def _node(work, placement, namespace, timeout, restarts=0):
    if namespace:
        network.enter(namespace)
    status = run_node(
        Launch(work, placement, hardware.probe(), 60, timeout, "no room.", max_restarts=restarts), Printer()
    )
    print(status.message, flush=True)
    os._exit(status.code)


def start_nodes(cli, work, *ranks, link=None, timeout=3):
    """`ranks` has each node's count."""
    address, port = link.address(0) if link else "127.0.0.1", free_port()
    places = [Placement(len(ranks), node, count, address, port) for node, count in enumerate(ranks)]
    return [cli.start("", before=partial(_node, work, p, link and link.namespace(p.node), timeout)) for p in places]


def hold_the_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)


def busy(rank):
    rank.world.connect(0)
    if rank.world.rank == 1:
        hold_the_gil(6)
    return Exit.DONE


@pytest.mark.slow
def test_a_rank_that_holds_the_gil_is_not_taken_for_lost(cli):
    for node in start_nodes(cli, busy, 1, 1):
        node.wait()


def stalled(victim, rank):
    rank.world.gather(None)
    if rank.world.rank == victim:
        os.kill(os.getpid(), signal.SIGSTOP)
    hold_the_gil(300)


@pytest.mark.slowest
@pytest.mark.parametrize("victim", [0, 2])
def test_ranks_that_hold_the_gil_still_name_a_frozen_peer_and_end(cli, victim):
    for node in start_nodes(cli, partial(stalled, victim), 1, 2):
        output = node.wait(1, timeout=60)
        assert f"lost rank {victim} on" in output or "was frozen" in output


def aborted(rank):
    """Node 1 dies, and NCCL aborts one of node 0's ranks before anything else notices."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    rank.world.gather(None)
    time.sleep({0: 300, 1: 2, 2: 0.5}[rank.world.rank])
    os.kill(os.getpid(), signal.SIGABRT if rank.world.rank == 1 else signal.SIGKILL)


@pytest.mark.slow
def test_nccls_abort_does_not_outrank_the_verdict(cli):
    first, _ = start_nodes(cli, aborted, 2, 1, timeout=60)
    assert "lost rank 2 on node 1" in first.wait(1, timeout=40)


def failing(kind, text, rank):
    raise kind(text)


@pytest.mark.parametrize(
    ("kind", "text", "said"),
    [
        (dist.DistBackendError, "ncclUnhandledCudaError. Last error:\nCuda failure 2 'out of memory'", "no room."),
        (dist.DistBackendError, "Last error:\nFailed to CUDA calloc async 608 bytes", "no room."),
        (torch.AcceleratorError, "CUDA error: out of memory", "no room."),
        (RuntimeError, "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "no room."),
        (dist.DistBackendError, "ncclRemoteError: remote process exited", "the connection between ranks failed"),
    ],
)
def test_every_library_s_lack_of_memory_is_told_as_such(cli, kind, text, said):
    [node] = start_nodes(cli, partial(failing, kind, text), 1)
    assert node.wait(1).startswith(said)


def test_a_restart_follows_one_full_stop(cli):
    node = partial(_node, partial(failing, MemoryError, ""), Placement(1, 0, 1, "127.0.0.1", 0), None, 3, restarts=1)
    assert "no room. Restart 1 of 1." in cli("", before=node, expect=1)


def idle(folder, rank):
    rank.world.gather(None)
    (folder / "idle").touch()
    time.sleep(300)


@pytest.mark.slow
@needs_namespaces
def test_heartbeats_cost_a_node_little_whatever_its_ranks(cli):
    with network.Network(2, None) as link:
        first, _ = start_nodes(cli, partial(idle, cli.folder), 1, 3, link=link, timeout=60)
        first.until((cli.folder / "idle").exists)
        time.sleep(2)
        began, before = time.monotonic(), [link.bytes_sent(node) for node in range(2)]
        time.sleep(4)
        rates = [(link.bytes_sent(node) - before[node]) / (time.monotonic() - began) for node in range(2)]
    assert all(0 < rate < 500 for rate in rates)


@pytest.mark.slow
def test_a_frozen_rank_is_named_under_torchrun(cli):
    """torchrun forks these ranks, which saves their imports. test_pretrain.py has it start interpreters."""
    line = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()} --start-method fork --run-path"
    flags = "pretrain --config micro.yaml --out run --steps 100k --no-compile --rank-timeout 3s"
    agent = cli.start(f"{line} {REPOSITORY / 'eftdist/__main__.py'} {flags}", module="torch.distributed.run")
    agent.until(lambda: len(cli.metrics("run")) >= 2)
    agent.ranks()[1].suspend()
    agent.process.join(60)
    assert agent.process.exitcode == 1 and "error: lost rank 1 on node 0" in agent.output
