"""Nodes as boxes: each in a network namespace, with its own folder and, if asked, its own core. Needs root."""

import os
import select
import socket
import subprocess
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path

from benchmarks.common import Values
from eftdist import processes
from eftdist.config.settings import parse
from eftdist.experiments import network
from eftdist.experiments.runner import last_words, start_run

_SOL_PACKET, _PACKET_VNET_HDR, _PACKET_IGNORE_OUTGOING, _ETH_P_ALL = 263, 15, 23, 3


def move_in(namespace: str, core: int | None) -> None:
    network.enter(namespace)
    if core is not None:
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[core % len(cores)]})


def log_of(out: Path, node: int) -> Path:
    return out / f"node{node}.log"


def start_box(link: network.Network, node: int, values: Values, out: Path, *, own_core: bool) -> BaseProcess:
    where = {"node_rank": node, "master_addr": link.address(0), "out": str(out / f"node{node}"), "resume": True}
    enter = partial(move_in, link.namespace(node), node if own_core else None)
    return start_run(
        parse(where | values), log_of(out, node), cuda=False, environment={"OMP_NUM_THREADS": "1"}, enter=enter
    )


def finish(boxes: dict[int, BaseProcess], out: Path, timeout: float = 3600) -> None:
    for node, box in boxes.items():
        box.join(timeout)
        if box.exitcode != 0:
            raise SystemExit(f"node {node} ended with {box.exitcode}: {last_words(log_of(out, node))}")


def _relay(namespace: str, seconds: float) -> None:
    network.enter(namespace)
    ends = [socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_ETH_P_ALL)) for _ in range(2)]
    for port, end in enumerate(ends):
        for option in (_PACKET_VNET_HDR, _PACKET_IGNORE_OUTGOING):  # the first keeps segmentation and checksums' state
            end.setsockopt(_SOL_PACKET, option, 1)
        end.bind((f"port{port}", 0))
    held: deque[tuple[float, socket.socket, bytes]] = deque()
    while True:
        for end in select.select(ends, [], [], max(0, held[0][0] - time.monotonic()) if held else None)[0]:
            held.append((time.monotonic() + seconds, ends[1 - ends.index(end)], end.recv(2**17)))
        while held and held[0][0] <= time.monotonic():
            _, other, frame = held.popleft()
            other.send(frame)


@contextmanager
def delayed(link: network.Network, round_trip: float) -> Iterator[None]:
    """Between two nodes. Not every kernel has netem, so a process that holds each frame back replaces the switch."""
    if not round_trip:
        yield
        return
    for port in ("port0", "port1"):
        subprocess.run(["ip", "-n", link.namespace("switch"), "link", "set", port, "nomaster"], check=True)
    relay = processes.start(_relay, link.namespace("switch"), round_trip / 2, cuda=False)
    try:
        yield
    finally:
        relay.kill()
        relay.join()
