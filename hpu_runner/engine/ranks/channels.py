"""The channels on which rank 0 sends its calls to the other ranks, and gets their answers."""

from __future__ import annotations

import os
import socket
import struct
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, NamedTuple

from hpu_runner.errors import DeviceError
from hpu_runner.forward_meta.meta import Ints
from hpu_runner.model_runner.batch import ModelForwardBatch
from hpu_runner.ops.groups import Group

# Rank 0 sends a batch to submit, or one of these, or of the classes below.
READ, STATS, CLOSE = "read", "stats", "close"


class SetAdapter(NamedTuple):
    """Rank 0's order to load an adapter, or without a folder, to unload it. Each rank answers."""

    name: str
    folder: str | None


class Forward(NamedTuple):
    """A batch to launch. Each replica answers with its drafts, and a `Sample` follows."""

    batch: ModelForwardBatch


class Sample(NamedTuple):
    """The bitmasks of the batch that was launched."""

    bitmasks: Mapping[str, Ints]


class Channel:
    """One end of the connection between rank 0 and another rank."""

    def __init__(self, connection: Connection, own_rank: int, rank: int, pid: int) -> None:
        self.rank = rank  # at the other end
        self._connection = connection
        self._loss = f"rank {own_rank} cannot go on: rank {rank} (process {pid}) has ended"
        _channels.add(self)

    def send(self, message: object) -> None:
        with self._naming_the_loss():
            self._connection.send(message)

    def receive(self) -> Any:
        with self._naming_the_loss():
            return self._connection.recv()

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def _naming_the_loss(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError):
            raise DeviceError(self._loss) from None


def channels_to_followers(world: Group) -> list[Channel]:
    """Rank 0's ends. Messages are pickled, so the socket is in a folder for this user alone."""
    with (
        tempfile.TemporaryDirectory() as folder,
        Listener(f"{folder}/ranks", "AF_UNIX", backlog=world.size) as listener,
    ):
        world.broadcast(f"{os.getpid()} {folder}/ranks")
        world.wait_for_all()  # all have called by then, so that no accept can hang
        accepted = [listener.accept() for _ in range(1, world.size)]
    return [Channel(connection, 0, *connection.recv()) for connection in accepted]


def channel_to_leader(world: Group) -> Channel:
    pid, _, path = world.broadcast("").partition(" ")
    try:
        connection = Client(path, "AF_UNIX")
        _require_own_user(connection)
        connection.send((world.rank, os.getpid()))
    except OSError as error:
        raise DeviceError(f"rank {world.rank} cannot reach rank 0: {error}") from None
    world.wait_for_all()
    return Channel(connection, world.rank, 0, int(pid))


def _require_own_user(connection: Connection) -> None:
    """The path came from a peer that nothing vouches for, and unpickling can run code."""
    credentials = struct.Struct("iII")  # process, user and group
    with socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as link:
        peer = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    if credentials.unpack(peer)[1] != os.geteuid():
        connection.close()
        raise PermissionError("its socket is another user's")


def _leave_to_parent() -> None:
    """A child's copy of a channel would hide its parent's death from the other ranks."""
    for channel in _channels:
        channel.close()


_channels: weakref.WeakSet[Channel] = weakref.WeakSet()
os.register_at_fork(after_in_child=_leave_to_parent)
