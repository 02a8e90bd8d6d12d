"""Chooses the network interface of a training worker.

By default gloo binds to the address of the host's name, which is often loopback, and NCCL to the first interface.
"""

import fcntl
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path

_SIOCGIFADDR = 0x8915  # Linux's ioctl for an interface's IPv4 address


def find_local_address(hosts: Sequence[str], rank: int) -> tuple[socket.AddressFamily, str]:
    """Return the address from which the executor `hosts[rank]` reaches the other `hosts`, and its family."""
    peer = next((host for host in hosts if host != hosts[rank]), hosts[rank])
    family, *_, peer_address = socket.getaddrinfo(peer, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(peer_address)  # looks up the route, and sends nothing
        return family, probe.getsockname()[0]


@contextmanager
def select_interface(address: str) -> Iterator[None]:
    """Make gloo and NCCL use the interface that has `address`, unless their environment variables are already set."""
    variables = {}
    if ip_address(address).is_loopback:  # NCCL reads its variable once per process, which may later have remote peers
        variables = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    elif interface := _find_interface(address):
        variables = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}  # "=": not a prefix
    variables = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]


def _find_interface(address: str) -> str | None:
    """Return None if no interface has `address` as its primary IPv4 or as an IPv6 address, or on another OS."""
    packed_address = ip_address(address).packed
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # it has no IPv4 address
                if fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(256, b"\0"))[20:24] == packed_address:
                    return name
    with suppress(OSError):
        for hex_address, *_, name in map(str.split, Path("/proc/net/if_inet6").read_text().splitlines()):
            if hex_address == packed_address.hex():
                return name
    return None
