"""The nodes meet at a TCP store on node 0, as in torchrun's static rendezvous, and number their ranks."""

import contextlib
import json
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from eftdist.errors import BadInput, Failure
from eftdist.launcher.addresses import endpoint, family, listening_address, resolve_address
from eftdist.launcher.placement import Placement
from eftdist.reporter import Reporter

_REMIND_SECONDS = 30
_ANSWER_SECONDS = 5  # the least that the store gets to greet a client, however late that comes


@dataclass(frozen=True)
class StoreAddress:
    """Where the store is, for a process that needs a connection of its own."""

    host: str
    port: int
    prefix: str = ""

    def connect(self, timeout: timedelta = timedelta(minutes=5)) -> dist.Store:
        store = dist.TCPStore(self.host, self.port, None, False, timeout, wait_for_workers=False)
        return dist.PrefixStore(self.prefix, store) if self.prefix else store


@dataclass(frozen=True)
class Rendezvous:
    store: Any  # a dist.Store, whose annotations lack clone()
    rank: int
    size: int
    master_ip: str  # as the other nodes reach node 0
    store_address: StoreAddress


def reserve_port(placement: Placement) -> socket.socket:
    """Binds the store's port in node 0's launcher, for rank 0 to listen on."""
    ip = listening_address(placement.address) or ("::" if socket.has_dualstack_ipv6() else "0.0.0.0")
    listener = socket.socket(family(ip))
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if ip == "::":
        listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    try:
        listener.bind((ip, placement.port))
    except OSError as error:
        listener.close()
        raise BadInput(
            f"cannot listen on port {placement.port}: {error.strerror}. Try another --master-port."
        ) from error
    return listener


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


def _wait_for_nodes(
    store: dist.Store, placement: Placement, ip: str, deadline: float, reporter: Reporter
) -> list[dict]:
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


def _connect_in_time(connect: Callable[[], Any], placement: Placement, deadline: float, reporter: Reporter) -> Any:
    """Connects with a deadline. The store's client would wait for ever on a service that accepts and stays silent."""
    outcome: Future[Any] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(connect())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()
    where = endpoint(placement.address, placement.port)
    try:
        with contextlib.suppress(TimeoutError):
            return outcome.result(_ANSWER_SECONDS)
        reporter.note(f"Waiting for an answer from {where}.")
        return outcome.result(min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX))
    except (TimeoutError, RuntimeError) as error:
        raise Failure(
            f"{where} does not answer as node 0 would. Check that --master-addr is node 0, and that no other service "
            "has that port; --master-port chooses another."
        ) from error


def _meet_at_launchers_store(placement: Placement, ip: str, timeout: timedelta, reporter: Reporter) -> Rendezvous:
    deadline = time.monotonic() + timeout.total_seconds()
    store, rank, size = _connect_in_time(
        lambda: next(dist.rendezvous("env://", timeout=timeout)), placement, deadline, reporter
    )
    prefix = f"eftdist/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    store = dist.PrefixStore(prefix, store)
    if rank == size - 1:
        store.set("ip", ip)
    return Rendezvous(store, rank, size, store.get("ip").decode(), StoreAddress(ip, placement.port, prefix))


def meet(
    placement: Placement, local_rank: int, listener: socket.socket | None, seconds: float, reporter: Reporter
) -> Rendezvous:
    deadline, timeout = time.monotonic() + seconds, timedelta(seconds=max(seconds, 30))
    host = ip = resolve_address(placement.address)
    if placement.local_rank is not None:
        return _meet_at_launchers_store(placement, ip, timeout, reporter)
    if placement.node == 0:
        own = listening_address(placement.address)
        host = own or "127.0.0.1"
        if not own:
            reporter.note(
                f"Listening on all addresses, since {placement.address} does not tell which one the other nodes use. "
                "With that address as --master-addr, node 0 listens on it alone."
            )

    def node_0_absent() -> str | None:
        with socket.socket(family(host)) as probe:
            probe.settimeout(2)
            refused = probe.connect_ex((host, placement.port))
        return f"node 0 at {endpoint(placement.address, placement.port)}" if refused else None

    if listener:
        descriptor = listener.detach()
        store = dist.TCPStore(
            host, placement.port, None, True, timeout, wait_for_workers=False, master_listen_fd=descriptor
        )
    else:
        _wait(node_0_absent, placement, deadline, reporter)
        store = _connect_in_time(
            lambda: StoreAddress(host, placement.port).connect(timeout), placement, deadline, reporter
        )
    if store.add(f"claim/{placement.node}/{local_rank}", 1) > 1:
        raise Failure(f"another process has joined as node {placement.node}. Give each node its own --node-rank.")
    nodes = _wait_for_nodes(store, placement, ip, deadline, reporter)
    counts = [node["ranks"] for node in nodes]
    rank = sum(counts[: placement.node]) + local_rank
    return Rendezvous(store, rank, sum(counts), nodes[-1]["ip"], StoreAddress(host, placement.port))
