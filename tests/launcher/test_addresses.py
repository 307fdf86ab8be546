"""Where a run listens."""

import shutil
import socket
import subprocess
import threading
from datetime import timedelta
from functools import partial

import pytest
import torch.distributed as dist

from eftdist.launcher import addresses
from eftdist.tools.experiments import network
from tests.harness import free_port
from tests.launcher.test_failures import needs_namespaces

TWO_NODES = "pretrain --config micro.yaml --nodes 2 --no-compile"


def listening(command, namespace):
    table = subprocess.check_output(["ss", "-Hltnp"] + ["--net", namespace] * bool(namespace), text=True)
    ours = [line for line in table.splitlines() for rank in command.ranks() if f"pid={rank.pid}," in line]
    return {line.split()[3].rpartition(":")[0].strip("[]") for line in ours}


def listeners_of_a_run(cli, flags, before=(None, None), link=None):
    line = f"{TWO_NODES} --steps 100k {flags}"
    nodes = [cli.start(f"{line} --node-rank {node} --out run{node}", before=before[node]) for node in range(2)]
    nodes[0].until(lambda: cli.metrics("run0"))
    found = [listening(nodes[node], link and link.namespace(node)) for node in range(2)]
    nodes[0].process.terminate()
    for node in nodes:
        node.wait(75)
    return found


@pytest.mark.skipif(not shutil.which("ss"), reason="needs ss, from iproute2")
@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_the_store_and_gloo_listen_on_the_runs_address_alone(cli, address):
    if ":" in address and not socket.has_dualstack_ipv6():
        pytest.skip("needs IPv6")
    assert listeners_of_a_run(cli, f"--master-addr {address} --master-port {free_port()}") == [{address}] * 2


def with_name(namespace, ip):
    """In this node's eyes, the host `first` has that address."""
    network.enter(namespace)
    look_up = socket.getaddrinfo
    socket.getaddrinfo = lambda host, *rest, **options: look_up(ip if host == "first" else host, *rest, **options)


@needs_namespaces
@pytest.mark.parametrize(("own_view", "expected"), [("127.0.1.1", {"*", "0.0.0.0"}), ("10.77.9.9", set())])
def test_node_0_is_reached_by_a_name_that_it_takes_for_loopback_or_for_a_nat(cli, own_view, expected):
    with network.Network(2, None) as link:
        views = [partial(with_name, link.namespace(node), ip) for node, ip in enumerate([own_view, link.address(0)])]
        first, second = listeners_of_a_run(cli, "--master-addr first", views, link)
    assert second == {link.address(1)} and {link.address(0)} <= first <= {link.address(0), *expected}
    assert ("Listening on all addresses" in (cli.folder / "command-0.log").read_text()) == bool(expected)


@needs_namespaces
def test_ipv6_is_used_on_an_interface_that_has_ipv4_too(cli):
    with network.Network(2, None) as link:
        for node in range(2):
            line = f"ip -n {link.namespace(node)} address add fd77::{node + 1}/64 dev wire nodad"
            subprocess.run(line.split(), check=True)
        views = [partial(network.enter, link.namespace(node)) for node in range(2)]
        assert listeners_of_a_run(cli, "--master-addr [fd77::1]", views, link) == [{"fd77::1"}, {"fd77::2"}]


def test_pinned_gloo_keeps_whatever_settings_torch_gives_it(monkeypatch):
    monkeypatch.setattr(dist.distributed_c10d, "ProcessGroupGloo", dist.ProcessGroupGloo)  # restored afterwards
    addresses._pin_gloo("127.0.0.1")
    pinned = dist.distributed_c10d.ProcessGroupGloo
    group = pinned(dist.HashStore(), 0, 1, timeout=timedelta(seconds=7), group_name="friends")
    assert (group.options._timeout, group.options.group_name) == (timedelta(seconds=7), "friends")


def test_localhost_stays_on_loopback():
    assert addresses.listening_address("localhost") == "127.0.0.1"


@pytest.mark.slow
@pytest.mark.parametrize("answer", [b"", b"HTTP/1.1 400 Bad Request\r\n\r\n"])
def test_another_service_on_the_port_does_not_outlast_the_join_timeout(cli, answer):
    clients = []

    def serve():
        for _ in range(2):  # a probe, and then the store's client
            clients.append(server.accept()[0])
            clients[-1].sendall(answer)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve, daemon=True).start()
        meeting = f"--node-rank 1 --master-addr 127.0.0.1 --master-port {server.getsockname()[1]} --join-timeout 1s"
        assert "no other service has that port" in cli.start(f"{TWO_NODES} {meeting}").wait(1, timeout=60)
