"""A rank's listening socket: it admits the ranks above, and tells any other caller why not."""

from __future__ import annotations

import logging
import socket
from contextlib import ExitStack, suppress

from hpu_runner.ops.greeting import Address, Answer, Greeting, StrangerError, receive, send
from hpu_runner.ops.mesh import has_hung_up

_log = logging.getLogger("hpu_runner")

_MOST_STRANGERS = 64  # that may stay without a word. Each holds a file descriptor

Guests = dict[int, tuple[Address, socket.socket]]  # by rank


class Reception:
    """A listener that never blocks on one caller. `links` closes the admitted connections."""

    def __init__(self, listener: socket.socket, mine: Greeting, links: ExitStack) -> None:
        self._listener, self._mine, self._links = listener, mine, links
        self._callers: dict[socket.socket, str] = {}  # the host of each, oldest first
        self.guests: Guests = {}
        self.last_refusal = ""
        listener.setblocking(False)

    @property
    def missing(self) -> list[int]:
        above = range(self._mine.rank + 1, self._mine.size)
        return [rank for rank in above if rank not in self.guests]

    def attend(self) -> None:
        """Deal with all that has arrived."""
        with suppress(BlockingIOError, ConnectionAbortedError):
            for _ in range(_MOST_STRANGERS):
                link, (host, _) = self._listener.accept()
                link.settimeout(None)
                self._callers[link] = host
        for link, host in list(self._callers.items()):
            try:
                if greeting := receive(link, Greeting):
                    self._admit(link, greeting)
            except StrangerError as error:
                self.last_refusal = f"a caller from {host}: {error}"
                _log.warning("rank %d turned away %s", self._mine.rank, self.last_refusal)
                self._turn_away(link, str(error))
            except OSError as error:
                self._turn_away(link, str(error))
        for link in list(self._callers)[: -_MOST_STRANGERS - self._mine.size]:
            self._turn_away(link, "it said nothing")

    def close(self) -> None:
        for link in list(self._callers):
            self._turn_away(link, "the meeting is over")

    def _admit(self, link: socket.socket, theirs: Greeting) -> None:
        if objection := self._mine.objection_to(theirs):
            raise StrangerError(objection)
        if not self._mine.rank:  # until rank 0 has answered, one that has ended may come again
            for rank in [rank for rank, (_, old) in self.guests.items() if has_hung_up(old)]:
                self.guests.pop(rank)[1].close()
        if theirs.rank not in self.missing:
            raise StrangerError(f"no rank {theirs.rank} is missing")
        del self._callers[link]
        self.guests[theirs.rank] = theirs.address, self._links.enter_context(link)

    def _turn_away(self, link: socket.socket, reason: str) -> None:
        del self._callers[link]
        with link, suppress(OSError):
            link.setblocking(False)
            send(link, Answer(refusal=reason))
