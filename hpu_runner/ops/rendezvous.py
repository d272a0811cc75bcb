"""How the ranks find each other: all call on rank 0, which tells each where the others listen."""

from __future__ import annotations

import itertools
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress

from hpu_runner.errors import ConfigError, DeviceError
from hpu_runner.ops.greeting import Address, Answer, Greeting, Terms, receive, send
from hpu_runner.ops.groups import Ranks
from hpu_runner.ops.mesh import Mesh, Peer
from hpu_runner.ops.reception import Guests, Reception

LOOPBACK = "127.0.0.1"
_JOIN_SECONDS = 300
_POLL_SECONDS = 0.02
_launched_meetings = itertools.count()  # these share the launcher's store; all ranks count alike


class Rendezvous:
    """The place where ranks meet: "host:port", or None for the ranks of Paddle's launcher.

    Rank 0 listens there, and any other on the address from which it reached rank 0, only until the
    others have called. A caller without the `key` is turned away. The key travels in the clear.
    """

    def __init__(self, address: str | None, key: str = "") -> None:
        self._address, self._key = address, key

    def connect(self, layout: Ranks, backend: str, terms: Callable[[], Terms] = dict) -> Ranks:
        """`layout` with its groups connected, once every rank has come with the same terms."""
        from hpu_runner.ops.distributed import connect_groups  # imports Paddle

        mesh = self.meet(layout.world.rank, layout.world.size, terms())
        return connect_groups(layout, mesh, backend)

    def meet(self, rank: int, size: int, terms: Terms) -> Mesh:
        def greeting(listener: socket.socket) -> Greeting:
            host, port = listener.getsockname()
            address = Address(pid=os.getpid(), host=host, port=port)
            return Greeting(rank=rank, size=size, address=address, key=self._key, terms=dict(terms))

        place = self._address or (_launched_address() if rank else f"{LOOPBACK}:0")
        try:
            with ExitStack() as links:
                guests = (self._visit if rank else self._host)(_split(place), greeting, links)
                peers = {other: Peer(at.pid, link) for other, (at, link) in guests.items()}
                mesh = Mesh(rank, peers)
                links.pop_all()
        except OSError as error:
            raise DeviceError(f"rank {rank} cannot meet the others at {place}: {error}") from None
        return mesh

    def announce(self, address: str) -> None:
        """Called on rank 0 when it listens at `address`."""
        if self._address is None:
            from paddle.base import core

            core.create_or_get_global_tcp_store().set(_launched_key(), address)

    def check_others(self) -> None:
        """Called while a rank waits. Whoever knows that another will never come raises here."""

    def _host(
        self,
        place: tuple[str, int],
        greeting: Callable[[socket.socket], Greeting],
        links: ExitStack,
    ) -> Guests:
        with socket.create_server(place, backlog=socket.SOMAXCONN) as listener:
            mine = greeting(listener)
            self.announce(f"{mine.address.host}:{mine.address.port}")
            guests = self._accept(listener, mine, links)
        addresses = [mine.address, *(guests[rank][0] for rank in sorted(guests))]
        for rank, (_, link) in guests.items():
            send(link, Answer(lower_ranks=addresses[:rank]))
        return guests

    def _visit(
        self,
        place: tuple[str, int],
        greeting: Callable[[socket.socket], Greeting],
        links: ExitStack,
    ) -> Guests:
        """Call rank 0 and every other rank below this one, and be called by those above."""
        first = links.enter_context(self._call(place))
        own_host = first.getsockname()[0]
        with socket.create_server((own_host, 0), backlog=socket.SOMAXCONN) as listener:
            mine = greeting(listener)
            send(first, mine)
            zero, *others = self._lower_ranks(first, mine.rank)
            guests = {0: (zero, first)}
            for rank, address in enumerate(others, 1):
                link = links.enter_context(socket.create_connection((address.host, address.port)))
                send(link, mine)
                guests[rank] = address, link
            return guests | self._accept(listener, mine, links)

    def _call(self, place: tuple[str, int]) -> socket.socket:
        for _ in self._patiently():
            with suppress(ConnectionRefusedError):
                link = socket.create_connection(place)
                link.settimeout(None)  # whatever default the program has set
                return link
        raise TimeoutError(f"rank 0 did not listen within {_JOIN_SECONDS} s")

    def _lower_ranks(self, first: socket.socket, rank: int) -> list[Address]:
        for _ in self._patiently():
            try:
                answer = receive(first, Answer)
            except ConnectionError:
                raise ConnectionError("rank 0 has ended, or something else listens there") from None
            if answer is None:
                continue
            if answer.refusal or len(answer.lower_ranks) != rank:
                raise ConfigError(f"rank 0 turned rank {rank} away: {answer.refusal}")
            return answer.lower_ranks
        raise TimeoutError(f"rank 0 did not answer within {_JOIN_SECONDS} s")

    def _accept(self, listener: socket.socket, mine: Greeting, links: ExitStack) -> Guests:
        """The ranks above this one."""
        with closing(Reception(listener, mine, links)) as reception:
            for _ in self._patiently():
                reception.attend()
                if not reception.missing:
                    return reception.guests
        missing = ", ".join(map(str, reception.missing))
        raise TimeoutError(
            f"rank {missing} did not come to {mine.address.host} within {_JOIN_SECONDS} s"
            + (f". It turned away {reception.last_refusal}" if reception.last_refusal else "")
        )

    def _patiently(self) -> Iterator[None]:
        """Turns of a wait. They are counted, not clocked, so that a pause uses up none."""
        for _ in range(int(_JOIN_SECONDS / _POLL_SECONDS)):
            yield
            self.check_others()
            time.sleep(_POLL_SECONDS)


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
