"""TCP links between rank 0 and each other rank, which work when the collectives do not."""

import json
import secrets
import socket
import time
from contextlib import suppress
from typing import Any

import psutil

from hvd_detect.distributed.stalls import name_ranks
from hvd_detect.distributed.world import World
from hvd_detect.errors import RankError

Message = dict[str, Any]

_LOOPBACK = "127.0.0.1"
_SECONDS_PER_TRY = 3
# Rank 0 answers one caller at a time.
_SECONDS_TO_ANSWER = 20


class Link:
    """Carries JSON objects, one a line."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(_SECONDS_PER_TRY)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket, self._unread, self._writable = connection, b"", True

    def send(self, **message: Any) -> None:
        """Sends a message, and never raises: a peer that takes nothing is found by its silence."""
        try:
            if self._writable:
                self.socket.sendall(json.dumps(message).encode() + b"\n")
        except OSError:
            self._writable = False

    def receive(self) -> list[Message] | None:
        """What has arrived, or None once the peer has gone."""
        try:
            data = self.socket.recv(1 << 16)
        except OSError:
            return None
        *lines, self._unread = (self._unread + data).split(b"\n")
        return [json.loads(line) for line in lines] if data else None


def connect_ranks(world: World, seconds: float) -> dict[int, Link]:
    """Each peer's link, by rank. Rank 0 listens only until all have called."""
    hosts = world.hosts
    if not world.is_chief:
        addresses, port, token = world.broadcast((list[str](), 0, ""))
        near = [_LOOPBACK] if hosts[world.rank] == hosts[0] else []
        return {0: _call([*near, *addresses], port, token, world.rank)}
    alone = world.local_size == world.size
    with socket.create_server((_LOOPBACK if alone else "", 0), backlog=world.size) as server:
        token = secrets.token_hex(16)
        world.broadcast(([] if alone else _addresses(), server.getsockname()[1], token))
        return _answer(server, token, hosts, seconds)


def _addresses() -> list[str]:
    """The addresses of all interfaces that are up, and so of the collectives' one too."""
    up = [name for name, state in psutil.net_if_stats().items() if state.isup]
    entries = [entry for name in up for entry in psutil.net_if_addrs().get(name, [])]
    addresses = [entry.address for entry in entries if entry.family == socket.AF_INET]
    return [address for address in addresses if address != _LOOPBACK]


def _call(addresses: list[str], port: int, token: str, rank: int) -> Link:
    for address in addresses:
        with suppress(OSError):
            link = Link(socket.create_connection((address, port), _SECONDS_PER_TRY))
            link.socket.sendall(f"{token}{rank:8d}".encode())
            # An address such as a Docker bridge's leads elsewhere from each host.
            link.socket.settimeout(_SECONDS_TO_ANSWER)
            if link.socket.recv(1) == b"+":
                link.socket.settimeout(_SECONDS_PER_TRY)
                return link
            link.socket.close()
    raise RankError(
        f"cannot reach rank 0 for the heartbeat, on TCP port {port} of {', '.join(addresses)}. "
        "Allow TCP between the hosts on all ports, as MPI and Gloo need too."
    )


def _answer(server: socket.socket, token: str, hosts: list[str], seconds: float) -> dict[int, Link]:
    links: dict[int, Link] = {}
    deadline = time.monotonic() + seconds
    server.settimeout(1)
    while missing := [rank for rank in range(1, len(hosts)) if rank not in links]:
        if time.monotonic() > deadline:
            raise RankError(
                f"{name_ranks(missing, hosts)} did not connect for the heartbeat in {seconds:g} s. "
                "Allow TCP between the hosts on all ports, as MPI and Gloo need too."
            )
        with suppress(OSError):
            link = Link(server.accept()[0])
            greeting = link.socket.recv(len(token) + 8, socket.MSG_WAITALL)
            if secrets.compare_digest(greeting[:-8], token.encode()):
                link.socket.sendall(b"+")
                links[int(greeting[-8:])] = link
            else:
                link.socket.close()
    return links
