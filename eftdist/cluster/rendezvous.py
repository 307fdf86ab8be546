"""The nodes meet at a TCP store on node 0, as in torchrun's static rendezvous, and number their ranks."""

import json
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psutil
import torch.distributed as dist

from eftdist.cluster.placement import Placement
from eftdist.errors import BadInput, Failure
from eftdist.reporter import Reporter

_REMIND_SECONDS = 30


@dataclass(frozen=True)
class Rendezvous:
    store: Any  # a dist.Store, whose annotations lack clone()
    rank: int
    size: int
    master_ip: str  # as the other nodes reach node 0


def reserve_port(placement: Placement) -> socket.socket:
    """Bound by node 0's launcher, for rank 0 to listen on. One node alone stays on loopback."""
    listener = socket.socket()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind(("" if placement.nodes > 1 else placement.address, placement.port))
    except OSError as error:
        listener.close()
        raise BadInput(
            f"cannot listen on port {placement.port}: {error.strerror}. Try another --master-port."
        ) from error
    return listener


def resolve_address(address: str) -> str:
    try:
        return socket.gethostbyname(address)
    except (OSError, UnicodeError) as error:
        raise BadInput(f"--master-addr {address} has no IPv4 address: {error}") from error


def choose_interface(master_ip: str) -> None:
    """Left alone, gloo listens where the host's name resolves to, which on many machines is loopback."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((master_ip, 1))  # only looks up the route
        own = probe.getsockname()[0]
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == own for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", name)


def _wait(absent: Callable[[], str | None], placement: Placement, deadline: float, reporter: Reporter) -> None:
    reminder = time.monotonic() + 3
    while who := absent():
        if time.monotonic() > deadline:
            raise Failure(
                f"{who} never came. Check that each node was started, with --nodes {placement.nodes} and a --node-rank "
                f"of its own; that --master-addr {placement.address} is node 0; and that no firewall blocks port "
                f"{placement.port}. --join-timeout waits longer."
            )
        if time.monotonic() > reminder and placement.nodes > 1:
            reporter.note(f"Waiting for {who}.")
            reminder += _REMIND_SECONDS
        time.sleep(0.05)


def _roll_call(store: dist.Store, placement: Placement, ip: str, deadline: float, reporter: Reporter) -> list[dict]:
    store.set(f"node/{placement.node}", json.dumps({"ranks": placement.local_ranks, "of": placement.nodes, "ip": ip}))
    present: dict[int, dict] = {}

    def absent() -> str | None:
        for node in set(range(placement.nodes)) - present.keys():
            if store.check([f"node/{node}"]):
                present[node] = json.loads(store.get(f"node/{node}"))
                if present[node]["of"] != placement.nodes:
                    raise BadInput(f"--nodes is {present[node]['of']} on node {node} and {placement.nodes} here")
        return ", ".join(f"node {node}" for node in range(placement.nodes) if node not in present) or None

    _wait(absent, placement, deadline, reporter)
    return [present[node] for node in range(placement.nodes)]


def meet(
    placement: Placement, local_rank: int, listener: socket.socket | None, seconds: float, reporter: Reporter
) -> Rendezvous:
    deadline, timeout = time.monotonic() + seconds, timedelta(seconds=max(seconds, 30))
    ip = resolve_address(placement.address)
    if placement.local_rank is not None:
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        store = dist.PrefixStore(f"eftdist/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        if rank == size - 1:
            store.set("ip", ip)
        return Rendezvous(store, rank, size, store.get("ip").decode())

    host = "127.0.0.1" if placement.node == 0 else ip

    def node_0_absent() -> str | None:
        with socket.socket() as probe:
            probe.settimeout(2)
            return (
                f"node 0 at {placement.address}:{placement.port}" if probe.connect_ex((host, placement.port)) else None
            )

    if not listener:
        _wait(node_0_absent, placement, deadline, reporter)
    descriptor = listener.detach() if listener else None
    store = dist.TCPStore(
        host, placement.port, None, bool(listener), timeout, wait_for_workers=False, master_listen_fd=descriptor
    )
    if store.add(f"claim/{placement.node}/{local_rank}", 1) > 1:
        raise Failure(f"another process has joined as node {placement.node}. Give each node its own --node-rank.")
    nodes = _roll_call(store, placement, ip, deadline, reporter)
    counts = [node["ranks"] for node in nodes]
    return Rendezvous(store, sum(counts[: placement.node]) + local_rank, sum(counts), nodes[-1]["ip"])
