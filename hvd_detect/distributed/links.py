"""TCP links between rank 0 and each other rank, which work when the collectives do not.

Rank 0 broadcasts where it listens, with a random token. Each other rank calls it, and sends the
token and its rank. Rank 0 accepts the call with one byte.
"""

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
_RANK_DIGITS = 8
_ACCEPTED = b"+"


class Link:
    """A connection to one peer, which carries a JSON object on each line."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(_SECONDS_PER_TRY)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self._unfinished_line = b""
        self._writable = True

    def send(self, **message: Any) -> None:
        """Sends a message, and never raises: a peer that takes nothing is found by its silence."""
        try:
            if self._writable:
                self.socket.sendall(json.dumps(message).encode() + b"\n")
        except OSError:
            self._writable = False

    def receive(self) -> list[Message] | None:
        """Returns the messages that have arrived, or None once the peer has gone."""
        try:
            data = self.socket.recv(1 << 16)
        except OSError:
            return None
        if not data:
            return None
        *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
        return [json.loads(line) for line in lines]


def connect_ranks(world: World, seconds: float) -> dict[int, Link]:
    """Returns this rank's links, by the peer's rank. Rank 0 listens only until all have called."""
    hosts = world.hosts
    if not world.is_chief:
        placeholder: tuple[list[str], int, str] = ([], 0, "")
        addresses, port, token = world.broadcast(placeholder)
        if hosts[world.rank] == hosts[0]:
            addresses = [_LOOPBACK, *addresses]
        return {0: _call(addresses, port, token, world.rank)}

    is_one_host = world.local_size == world.size
    interface = _LOOPBACK if is_one_host else ""  # the empty address means all interfaces
    with socket.create_server((interface, 0), backlog=world.size) as server:
        token = secrets.token_hex(16)
        addresses = [] if is_one_host else _addresses()
        _, port = server.getsockname()
        world.broadcast((addresses, port, token))
        return _answer(server, token, hosts, seconds)


def _addresses() -> list[str]:
    """Returns the IPv4 address of each interface that is up. The collectives use one of them."""
    up = [name for name, state in psutil.net_if_stats().items() if state.isup]
    addresses = []
    for interface in up:
        for entry in psutil.net_if_addrs().get(interface, []):
            if entry.family == socket.AF_INET and entry.address != _LOOPBACK:
                addresses.append(entry.address)
    return addresses


def _call(addresses: list[str], port: int, token: str, rank: int) -> Link:
    """Returns a link through the first of the addresses at which rank 0 accepts the call."""
    for address in addresses:
        with suppress(OSError):
            link = Link(socket.create_connection((address, port), _SECONDS_PER_TRY))
            link.socket.sendall(f"{token}{rank:{_RANK_DIGITS}d}".encode())
            # An address such as a Docker bridge's leads elsewhere from each host.
            link.socket.settimeout(_SECONDS_TO_ANSWER)
            if link.socket.recv(1) == _ACCEPTED:
                link.socket.settimeout(_SECONDS_PER_TRY)
                return link
            link.socket.close()
    raise RankError(
        f"cannot reach rank 0 for the heartbeat, on TCP port {port} of {', '.join(addresses)}. "
        "Allow TCP between the hosts on all ports, as MPI and Gloo need too."
    )


def _answer(server: socket.socket, token: str, hosts: list[str], seconds: float) -> dict[int, Link]:
    """Accepts calls until every other rank has a link. A caller without the token is dropped."""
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
            connection, _ = server.accept()
            link = Link(connection)
            greeting = link.socket.recv(len(token) + _RANK_DIGITS, socket.MSG_WAITALL)
            given_token = greeting[:-_RANK_DIGITS]
            given_rank = greeting[-_RANK_DIGITS:]
            if secrets.compare_digest(given_token, token.encode()):
                link.socket.sendall(_ACCEPTED)
                links[int(given_rank)] = link
            else:
                link.socket.close()
    return links
