"""How the ranks find each other: all call on rank 0, which tells each where the others listen."""

from __future__ import annotations

import itertools
import os
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from hpu_runner.errors import ConfigError, DeviceError
from hpu_runner.ops.groups import Ranks
from hpu_runner.ops.mesh import Mesh, Peer

LOOPBACK = "127.0.0.1"
_JOIN_SECONDS = 300
_POLL_SECONDS = 0.02
_MAGIC = b"hpurank1"
_GREETING = struct.Struct("<8sIIII")  # the magic, rank, world size, process id, listening port
_launched_meetings = itertools.count()  # these share the launcher's store; all ranks count alike


class Rendezvous:
    """The place where ranks meet: "host:port", or None for the ranks of Paddle's launcher.

    A rank listens on that host's address alone, and only until the others have called.
    """

    def __init__(self, address: str | None) -> None:
        self._address = address

    def connect(self, layout: Ranks, backend: str) -> Ranks:
        """`layout` with its groups connected, once every rank has come."""
        from hpu_runner.ops.distributed import connect_groups  # imports Paddle

        return connect_groups(layout, self.meet(layout.world.rank, layout.world.size), backend)

    def meet(self, rank: int, size: int) -> Mesh:
        try:
            with ExitStack() as links:
                mesh = self._visit(rank, size, links) if rank else self._host(size, links)
                links.pop_all()
        except OSError as error:
            raise DeviceError(f"rank {rank} cannot meet the others: {error}") from None
        return mesh

    def announce(self, address: str) -> None:
        """Called on rank 0 when it listens at `address`."""
        if self._address is None:
            from paddle.base import core

            core.create_or_get_global_tcp_store().set(_launched_key(), address)

    def check_others(self) -> None:
        """Called while a rank waits. Whoever knows that another will never come raises here."""

    def _host(self, size: int, links: ExitStack) -> Mesh:
        host, port = _split(self._address or f"{LOOPBACK}:0")
        with socket.create_server((host, port), backlog=size) as listener:
            self.announce(f"{host}:{listener.getsockname()[1]}")
            peers, greetings = self._accept(listener, range(1, size), size, links)
        greetings[0] = _greeting(0, size, port)
        for rank, peer in peers.items():
            peer.link.sendall(b"".join(greetings[lower] for lower in range(rank)))
        return Mesh(0, peers)

    def _visit(self, rank: int, size: int, links: ExitStack) -> Mesh:
        """Call rank 0 and every other rank below this one, and be called by those above."""
        host, port = _split(self._address or _launched_address())
        first = links.enter_context(self._call(host, port))
        with socket.create_server((host, 0), backlog=size) as listener:
            mine = _greeting(rank, size, listener.getsockname()[1])
            first.sendall(mine)
            peers = {}
            for lower in range(rank):
                theirs = first.recv(_GREETING.size, socket.MSG_WAITALL)
                if len(theirs) < _GREETING.size or not theirs.startswith(_MAGIC):
                    raise ConnectionError(f"rank 0 has ended, or is not at {host}:{port}")
                *_, pid, their_port = _GREETING.unpack(theirs)
                link = first
                if lower:
                    link = links.enter_context(socket.create_connection((host, their_port)))
                    link.sendall(mine)
                peers[lower] = Peer(pid, link)
            higher, _ = self._accept(listener, range(rank + 1, size), size, links)
        return Mesh(rank, peers | higher)

    def _call(self, host: str, port: int) -> socket.socket:
        for _ in self._patiently():
            with suppress(ConnectionRefusedError):
                link = socket.create_connection((host, port))
                link.settimeout(None)  # whatever default the program has set
                return link
        raise TimeoutError(f"rank 0 did not listen at {host}:{port} within {_JOIN_SECONDS} s")

    def _accept(
        self, listener: socket.socket, ranks: range, size: int, links: ExitStack
    ) -> tuple[dict[int, Peer], dict[int, bytes]]:
        """The connections and the greetings of `ranks`. A caller that is no rank is ignored."""
        peers: dict[int, Peer] = {}
        greetings: dict[int, bytes] = {}
        callers: list[socket.socket] = []
        listener.setblocking(False)
        try:
            for _ in self._patiently():
                with suppress(BlockingIOError, ConnectionAbortedError):
                    while True:
                        callers.append(listener.accept()[0])
                for link in list(callers):
                    if not (greeting := _read_greeting(link)):
                        continue
                    _, rank, their_size, pid, _ = _GREETING.unpack(greeting)
                    if their_size != size or rank not in ranks or rank in peers:
                        raise ConfigError(
                            f"process {pid} came as rank {rank} of {their_size}, but this "
                            f"rendezvous is for {size} ranks, each of them once"
                        )
                    callers.remove(link)
                    peers[rank], greetings[rank] = Peer(pid, links.enter_context(link)), greeting
                if len(peers) == len(ranks):
                    return peers, greetings
        finally:
            for stranger in callers:
                stranger.close()
        missing = ", ".join(str(rank) for rank in ranks if rank not in peers)
        raise TimeoutError(f"rank {missing} did not come within {_JOIN_SECONDS} s")

    def _patiently(self) -> Iterator[None]:
        """Turns of a wait. They are counted, not clocked, so that a pause uses up none."""
        for _ in range(int(_JOIN_SECONDS / _POLL_SECONDS)):
            yield
            self.check_others()
            time.sleep(_POLL_SECONDS)


def _greeting(rank: int, size: int, port: int) -> bytes:
    return _GREETING.pack(_MAGIC, rank, size, os.getpid(), port)


def _read_greeting(link: socket.socket) -> bytes | None:
    """A rank's greeting, if a whole one has arrived."""
    link.settimeout(None)
    with suppress(OSError):
        arrived = link.recv(_GREETING.size, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        if len(arrived) == _GREETING.size and arrived.startswith(_MAGIC):
            return link.recv(_GREETING.size)
    return None


def _split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) >= 2**16:
        raise ConfigError(f"rendezvous should be host:port, got {address!r}")
    return host, int(port)


def _launched_key() -> str:
    return f"hpu_runner/rendezvous/{next(_launched_meetings)}"


def _launched_address() -> str:
    from paddle.base import core

    return str(core.create_or_get_global_tcp_store().get(_launched_key()).decode())
