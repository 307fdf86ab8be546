"""Nodes as boxes: each in a network namespace, with its own folder and, if asked, its own core. Needs root."""

import os
import select
import socket
import subprocess
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Self

from benchmarks.common import Values, free_port
from eftdist import processes
from eftdist.coordinator.command import coordinate
from eftdist.reporter import Reporter
from eftdist.rounds.net import visitor
from eftdist.rounds.net.invite import Invite
from eftdist.run.config.settings import parse
from eftdist.tools.experiments import network
from eftdist.tools.experiments.runner import last_words, start_run

_SOL_PACKET, _PACKET_VNET_HDR, _PACKET_IGNORE_OUTGOING, _ETH_P_ALL = 263, 15, 23, 3
_SO_RCVBUFFORCE = 33


def move_in(namespace: str | None, core: int | None) -> None:
    if namespace:
        network.enter(namespace)
    if core is not None:
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[core % len(cores)]})


def log_of(out: Path, node: int) -> Path:
    return out / f"node{node}.log"


def start_box(link: network.Network, node: int, values: Values, out: Path, *, own_core: bool) -> BaseProcess:
    where = {"node_rank": node, "out": str(out / f"node{node}"), "resume": True}
    where |= {} if "invite" in values else {"master_addr": link.address(0)}
    where |= {"secret_file": link.secret_file} if values.get("exchange") == "local" and "invite" not in values else {}
    enter = partial(move_in, link.namespace(node), node if own_core else None)
    return start_run(
        parse(where | values), log_of(out, node), cuda=False, environment={"OMP_NUM_THREADS": "1"}, enter=enter
    )


def finish(boxes: dict[int, BaseProcess], out: Path, timeout: float = 3600) -> None:
    for node, box in boxes.items():
        box.join(timeout)
        if box.exitcode != 0:
            raise SystemExit(f"node {node} ended with {box.exitcode}: {last_words(log_of(out, node))}")


def _hold_back(namespace: str, devices: tuple[str, str], seconds: float) -> None:
    """Passes every frame between two devices, `seconds` late."""
    network.enter(namespace)
    ends = [socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_ETH_P_ALL)) for _ in devices]
    for device, end in zip(devices, ends, strict=True):
        for option in (_PACKET_VNET_HDR, _PACKET_IGNORE_OUTGOING):  # the first keeps segmentation and checksums' state
            end.setsockopt(_SOL_PACKET, option, 1)
        end.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 2**25)
        end.bind((device, 0))
    held: deque[tuple[float, socket.socket, bytes]] = deque()
    while True:
        for end in select.select(ends, [], [], max(0, held[0][0] - time.monotonic()) if held else None)[0]:
            held.append((time.monotonic() + seconds, ends[1 - ends.index(end)], end.recv(2**17)))
        while held and held[0][0] <= time.monotonic():
            _, other, frame = held.popleft()
            with suppress(OSError):  # a full queue drops the frame, as a router's would
                other.send(frame)


@contextmanager
def delayed(link: network.Network, round_trip: float, node: int = 0) -> Iterator[None]:
    """Delays all that goes to and from one node. Not every kernel has netem, so a process holds each frame back."""
    if not round_trip:
        yield
        return
    switch, port = link.namespace("switch"), f"port{node}"
    for change in (f"set {port} nomaster", "add inner up master switch type veth peer name outer", "set outer up"):
        subprocess.run(["ip", "-n", switch, "link", *change.split()], check=True)
    relay = processes.start(_hold_back, switch, (port, "outer"), round_trip / 2, cuda=False)
    try:
        yield
    finally:
        relay.kill()
        relay.join()


class _Log(Reporter):
    def __init__(self, path: Path) -> None:
        self._path = path

    def note(self, text: str) -> None:
        with self._path.open("a") as file:
            print(text, file=file)


def _coordinate(namespace: str | None, core: int | None, folder: Path, address: str, port: int | None) -> None:
    move_in(namespace, core)
    coordinate(folder, address, port, None, _Log(folder.with_suffix(".log")))


class Hub:
    """A coordinator in a process of its own. Without a `link` it is on loopback."""

    def __init__(
        self, folder: Path, link: network.Network | None = None, node: int = 0, core: int | None = None
    ) -> None:
        self.folder, self._core = folder, core
        self._namespace = link.namespace(node) if link else None
        self._address = link.address(node) if link else "127.0.0.1"
        self._port = None if link else free_port()  # the host's usual port may be taken
        self._visitor = ThreadPoolExecutor(1, initializer=partial(move_in, self._namespace, None))

    def start(self) -> None:
        self.process = processes.start(
            _coordinate, self._namespace, self._core, self.folder, self._address, self._port, cuda=False
        )
        while not (self.folder / "invite").exists():
            time.sleep(0.02)
        self.invite = Invite.read(self.folder / "invite")

    def kill(self) -> None:
        self.process.kill()
        self.process.join()

    def status(self) -> Values | None:
        """Returns None while the coordinator is down."""
        try:
            return self._visitor.submit(visitor.status, self.invite).result()
        except visitor.NotYet:
            return None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()
        self._visitor.shutdown()
