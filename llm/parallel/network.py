"""Choosing the network interface on which gloo listens.

Left alone, gloo listens at the address of the host's name. Debian and many containers map that name to loopback, where
no other node can connect, even though NCCL finds its own way.
"""

import ipaddress
import os
import socket

import psutil
import torch.distributed as dist

INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
_ADDRESS_KEY = "dalsegno/address-of-the-last-rank"


def choose_gloo_interface(store: dist.Store, rank: int, world_size: int) -> None:
    """Point gloo at the interface that reaches the other nodes, unless the user has named one. Call on all ranks."""
    address = source_address(os.environ["MASTER_ADDR"])
    if rank == world_size - 1:
        store.set(_ADDRESS_KEY, address)
    if INTERFACE_VARIABLE in os.environ:
        return
    if is_loopback(address):
        # This is the master's own node, so take the route to another node instead.
        address = source_address(store.get(_ADDRESS_KEY).decode())
    if is_loopback(address):
        return  # the nodes share one machine
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ[INTERFACE_VARIABLE] = interface
            return


def source_address(host: str) -> str:
    """This machine's address on the route to `host`. Connecting a UDP socket finds the route, and sends nothing."""
    routes = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
    # gloo takes an interface's first address, which is the IPv4 one where there are both.
    family, kind, _, _, destination = min(routes, key=lambda route: route[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(destination)
        return probe.getsockname()[0]


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def is_this_machine(host: str) -> bool:
    route = source_address(host)
    return is_loopback(route) or any(entry[4][0] == route for entry in socket.getaddrinfo(host, 1))
