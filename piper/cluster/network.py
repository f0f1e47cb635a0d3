"""How workers find each other: the store in which they meet, and the interface that they use."""

import ipaddress
import socket
import sys
from collections.abc import Mapping, Sequence
from datetime import timedelta

import psutil

from piper.cluster.door import EVERY_INTERFACE, LOOPBACK, listen

_GLOO, _NCCL = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"
_LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
_STORE_SECONDS = 60


def serve_store(host: str) -> tuple[object, int]:
    """Give a store that listens at `host` for as long as it is held, and its port."""
    import torch.distributed as dist

    # Left to make its own socket, the store would listen on every interface.
    listener = listen(host)
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        LOOPBACK if host == EVERY_INTERFACE else host,
        port,
        is_master=True,
        timeout=timedelta(seconds=_STORE_SECONDS),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    return store, port


def host_addresses(connections: Sequence[socket.socket]) -> list[str | None]:
    """Give the address at which others reach each connection's host; None if all are this host."""
    if connections[0].family == socket.AF_UNIX:
        return [None] * len(connections)
    ends = [(_plain(each.getpeername()[0]), _plain(each.getsockname()[0])) for each in connections]
    ours = next((near for far, near in ends if not (far.is_loopback or far == near)), None)
    if ours is None:
        return [None] * len(connections)
    return [str(ours if far.is_loopback or far == near else far) for far, near in ends]


def interface_settings(address: str | None, chosen: Mapping[str, str]) -> dict[str, str]:
    """Give a worker's `chosen` environment the interfaces for a host that is reached at `address`.

    Gloo would take the address of the host's name, which is often a loopback address.
    """
    if address is None:
        return {_GLOO: _LOOPBACK_INTERFACE, _NCCL: _LOOPBACK_INTERFACE, **chosen}
    interfaces = psutil.net_if_addrs()
    settings = {
        name: value
        for name, value in chosen.items()
        if not (name in (_GLOO, _NCCL) and value == _LOOPBACK_INTERFACE)
    }
    if not set(settings.get(_GLOO, "").split(",")) <= interfaces.keys():
        settings.pop(_GLOO, None)
        for name, entries in interfaces.items():
            if any(entry.address.partition("%")[0] == address for entry in entries):
                settings[_GLOO] = name
    return settings


def _plain(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    address = ipaddress.ip_address(text.partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address
