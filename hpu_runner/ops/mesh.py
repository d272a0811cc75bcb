"""The sockets between the ranks' processes, and the one collective that runs on them.

Paddle's gloo groups would not do: they can never be freed, they give up on a rank that is paused
for 30 s, and they crash a forked child as it exits.
"""

from __future__ import annotations

import os
import select
import socket
import struct
import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple, NoReturn

from hpu_runner.errors import DeviceError

_SILENT_SECONDS = 20  # after which another machine counts as lost
_PROBE_SECONDS = 4
_LENGTH = struct.Struct("<Q")


class Peer(NamedTuple):
    """Another rank's process, and the connection to it."""

    pid: int
    link: socket.socket


class Mesh:
    """One rank's connections to all the others, by world rank.

    No wait has a time limit. A rank that dies closes its sockets, which ends the wait for it.
    A machine that dies closes nothing, so the kernel probes the links that leave this one.
    """

    def __init__(self, rank: int, peers: dict[int, Peer]) -> None:
        self.rank, self._peers = rank, peers
        self._closed_because: str | None = None
        self.host: str = next(iter(peers.values())).link.getsockname()[0]  # as the others know it
        self._hosts = {other: peer.link.getpeername()[0] for other, peer in peers.items()}
        for other, peer in peers.items():
            peer.link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            peer.link.setblocking(False)
            if self._hosts[other] != self.host:
                _end_when_silent(peer.link)
        _meshes.add(self)

    def all_gather(self, members: Sequence[int], mine: bytes) -> list[bytes | bytearray]:
        """What each of `members` brought, in their order. This rank is one of them."""
        if self._closed_because:
            self._fail(self._closed_because)
        message = _LENGTH.pack(len(mine)) + mine
        transfers = {
            rank: _Transfer(self._peers[rank].link, message)
            for rank in members
            if rank != self.rank
        }
        try:
            _complete(list(transfers.values()))
        except (OSError, EOFError) as error:
            self.fail(error)
        except BaseException:
            self.close("a collective was interrupted")  # half a message is left in the sockets
            raise
        return [mine if rank == self.rank else transfers[rank].received for rank in members]

    def fail(self, error: BaseException | str) -> NoReturn:
        """Raise a failure to communicate as a `DeviceError`, naming the ranks that are gone."""
        if not self._closed_because:
            gone = [rank for rank, peer in sorted(self._peers.items()) if has_hung_up(peer.link)]
            self.close(self._loss_of(gone) if gone else str(error))
        self._fail(str(self._closed_because))

    def check(self, ranks: Iterable[int]) -> None:
        """Raise if one of `ranks` is lost. It reads nothing, so any thread may call it."""
        poll, links = select.poll(), {self._peers[rank].link.fileno(): rank for rank in ranks}
        for link in links.keys() - {-1}:
            poll.register(link, select.POLLRDHUP)
        gone = sorted(links[link] for link, _ in poll.poll(0))
        if gone or self._closed_because:
            self._fail(self._closed_because or self._loss_of(gone))

    def close(self, because: str = "its runner is closed") -> None:
        self._closed_because = self._closed_because or because
        for peer in self._peers.values():
            peer.link.close()

    def _loss_of(self, ranks: Sequence[int]) -> str:
        if all(self._hosts[rank] == self.host for rank in ranks):
            named = (f"{rank} (process {self._peers[rank].pid})" for rank in ranks)
            return f"rank {', '.join(named)} has ended"
        named = (
            f"{rank} (process {self._peers[rank].pid} at {self._hosts[rank]})" for rank in ranks
        )
        return (
            f"rank {', '.join(named)} has ended, or has been out of reach for {_SILENT_SECONDS} s"
        )

    def _fail(self, cause: str) -> NoReturn:
        raise DeviceError(f"rank {self.rank} cannot go on: {cause}") from None


class _Transfer:
    """A message on its way to one peer, and that peer's message on its way here."""

    def __init__(self, link: socket.socket, message: bytes) -> None:
        self.link = link
        self.received = bytearray(_LENGTH.size)  # the length at first, then the content
        self._has_length = False
        self._unsent, self._unfilled = memoryview(message), memoryview(self.received)

    def advance(self) -> int:
        """Move what can be moved now. Returns the poll events to wait for, or 0 when done."""
        try:
            while self._unsent:
                self._unsent = self._unsent[self.link.send(self._unsent) :]
        except BlockingIOError:
            pass
        try:
            while self._unfilled:
                if not (count := self.link.recv_into(self._unfilled)):
                    raise EOFError("a connection was closed")
                self._unfilled = self._unfilled[count:]
                if not self._unfilled and not self._has_length:
                    self.received = bytearray(*_LENGTH.unpack(self.received))
                    self._has_length, self._unfilled = True, memoryview(self.received)
        except BlockingIOError:
            pass
        return select.POLLOUT * bool(self._unsent) | select.POLLIN * bool(self._unfilled)


def _complete(transfers: list[_Transfer]) -> None:
    """Send and receive together: two ranks that both sent first would fill each other's buffers."""
    while waiting := {transfer: events for transfer in transfers if (events := transfer.advance())}:
        poll = select.poll()
        for transfer, events in waiting.items():
            poll.register(transfer.link, events)
        poll.poll()
        transfers = list(waiting)


def _end_when_silent(link: socket.socket) -> None:
    """The other kernel answers the probes, so a rank that is only slow is still waited for."""
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _PROBE_SECONDS)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _PROBE_SECONDS)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _SILENT_SECONDS)


def has_hung_up(link: socket.socket) -> bool:
    """Reads past whatever the peer sent before it went."""
    try:
        while link.recv(2**20, socket.MSG_DONTWAIT):
            pass
    except BlockingIOError:
        return False
    except OSError:
        return True
    return True


def _leave_to_parent() -> None:
    """A child's copy of a socket would hide its parent's death from the other ranks."""
    for mesh in _meshes:
        mesh.close("this process is a fork of the one that the other ranks know")


_meshes: weakref.WeakSet[Mesh] = weakref.WeakSet()
os.register_at_fork(after_in_child=_leave_to_parent)
