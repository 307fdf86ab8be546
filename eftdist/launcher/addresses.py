"""Where a node listens: on the run's own address alone, be it IPv4 or IPv6."""

import contextlib
import ipaddress
import os
import socket
from datetime import timedelta
from typing import Any

import psutil
import torch.distributed as dist

from eftdist.errors import BadInput


def family(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def endpoint(host: str, port: int) -> str:
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"


def resolve_address(address: str) -> str:
    """Prefers IPv4 where a name has both kinds, so that all nodes choose alike."""
    try:
        found = socket.getaddrinfo(address.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise BadInput(f"--master-addr {address} is neither an IP address nor a known host: {error}") from error
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def own_address(towards: str) -> str:
    with socket.socket(family(towards), socket.SOCK_DGRAM) as probe:
        probe.connect((towards, 1))  # only looks up the route
        return probe.getsockname()[0]


def names_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address.strip("[]")).is_loopback
    except ValueError:
        return address.lower() in ("localhost", "ip6-localhost")


def listening_address(address: str) -> str | None:
    """Returns where node 0 listens, given `--master-addr`, or None if it cannot tell which address the others use."""
    ip = resolve_address(address)
    if ipaddress.ip_address(ip).is_loopback:  # as Debian's /etc/hosts makes of a machine's own name
        return ip if names_loopback(address) else None
    with contextlib.suppress(OSError), socket.socket(family(ip)) as probe:
        probe.bind((ip, 0))
        return ip
    with contextlib.suppress(OSError):
        return own_address(towards=ip)  # the address is a NAT's, which forwards to the one that faces it
    return None


def _pin_gloo(ip: str) -> None:
    """Binds gloo to `ip`. It would take the interface's first address, and `init_process_group` drops its options."""
    gloo: Any = dist.ProcessGroupGloo

    class PinnedGloo(gloo):
        def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta, **settings: Any) -> None:
            options = gloo._Options()
            options._devices, options._timeout = [gloo.create_device(hostname=ip)], timeout
            for name, value in settings.items():  # they differ by torch's version, such as `enable_reconfigure`
                setattr(options, name, value)
            super().__init__(store, rank, size, options)

    vars(dist.distributed_c10d)["ProcessGroupGloo"] = PinnedGloo


def choose_interface(master_ip: str) -> None:
    """Picks the interface that faces node 0. By default gloo listens on the host name's address, often loopback."""
    own = own_address(towards=master_ip)
    for name, addresses in psutil.net_if_addrs().items():
        ips = [address.address for address in addresses if address.family in (socket.AF_INET, socket.AF_INET6)]
        if own not in ips:
            continue
        if own != ips[0] and "GLOO_SOCKET_IFNAME" not in os.environ:
            _pin_gloo(own)
        if "NCCL_SOCKET_IFNAME" not in os.environ:
            os.environ.setdefault("NCCL_SOCKET_FAMILY", family(own).name)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", name)
