"""The links between simulated cards: what Paddle's `ProcessGroupCustom` calls in the plugin.

Each rank is a process. Rank 0 collects the others' bytes over local sockets, and sends the result.
The sockets are files, so they join network namespaces, as the cards' own ports join machines.
"""

from __future__ import annotations

import ctypes
import secrets
import socket
import time
from collections.abc import Callable
from multiprocessing.connection import Client, Connection
from pathlib import Path

import numpy as np

from hpu_runner.errors import DeviceError
from hpu_runner.ops.sim import plugin
from hpu_runner.ops.sim.arrays import BF16, F16, F32, I8, I32, I64, U8, Array, view, wide
from hpu_runner.ops.sim.card import Card
from hpu_runner.ops.sim.checks import RefusedError, refuse

_JOIN_SECONDS = 300
# By Paddle's C_DataType and C_CCLReduceOp. These are all that the vendor's runtime takes.
_DTYPES = {2: U8, 6: I8, 8: I32, 9: I64, 10: F16, 11: F32, 13: BF16}
_REDUCTIONS: dict[int, np.ufunc] = {0: np.add, 2: np.maximum, 3: np.minimum, 4: np.multiply}


class _Communicator:
    """A group's sockets. Half of the random `identity` names one, and half admits a rank."""

    def __init__(self, identity: bytes, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        address, key = f"/tmp/hpu-runner-{identity[:16].decode()}", identity[16:]
        self._peers = [_connect(address)] if rank else _accept(address, key, size)
        if rank:
            self._peers[0].send_bytes(key + bytes([rank]))
        modules = self.combine(np.array([Card.in_use.module], I32), np.concatenate)
        self.nodes = int(np.sum(modules == modules[0]))  # a node has each module once

    def combine(self, mine: Array, join: Callable[[list[Array]], Array]) -> Array:
        """`join` of every rank's flat array, in rank order."""
        if self.rank:
            self._peers[0].send_bytes(mine.view(U8).data)
            return np.frombuffer(self._peers[0].recv_bytes(), mine.dtype)
        others = [peer.recv_bytes() for peer in self._peers]
        if any(len(other) != mine.nbytes for other in others):
            refuse("the ranks are out of step, and sent tensors of different sizes")
        result = join([mine, *(np.frombuffer(other, mine.dtype) for other in others)])
        for peer in self._peers:
            peer.send_bytes(result.view(U8).data)
        return result

    def close(self) -> None:
        for peer in self._peers:
            peer.close()


def _accept(address: str, key: bytes, size: int) -> list[Connection]:
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(address)
        try:
            server.listen(size)
            server.settimeout(_JOIN_SECONDS)
            peers = [Connection(server.accept()[0].detach()) for _ in range(1, size)]
        finally:
            Path(address).unlink()
    by_greeting = {peer.recv_bytes(len(key) + 1): peer for peer in peers}
    if by_greeting.keys() != {key + bytes([other]) for other in range(1, size)}:
        refuse("a process that is no rank has joined")
    return [by_greeting[greeting] for greeting in sorted(by_greeting)]


def _connect(address: str) -> Connection:
    deadline = time.monotonic() + _JOIN_SECONDS
    while True:
        try:
            return Client(address, "AF_UNIX")
        except (FileNotFoundError, ConnectionRefusedError):  # rank 0 has yet to listen
            if time.monotonic() > deadline:
                raise
            time.sleep(0.01)


_communicators: list[_Communicator] = []  # Paddle knows each by its place here, from 1


def _make_identity(address: int, size: int, *_: int) -> None:
    ctypes.memmove(address, secrets.token_hex(size).encode(), size)


def _join(identity: int, length: int, rank: int, size: int, handle: int, *_: int) -> None:
    _communicators.append(_Communicator(ctypes.string_at(identity, length), rank, size))
    view(handle, [1], I64)[0] = len(_communicators)


def _all_reduce(
    source: int, target: int, count: int, dtype: int, op: int, handle: int, stream: int, *_: int
) -> None:
    mine, group = _values(source, count, dtype), _communicators[handle - 1]
    if op not in _REDUCTIONS:
        refuse("it has no such reduction")

    def reduced(parts: list[Array]) -> Array:
        total = wide(parts[0])
        with np.errstate(all="ignore"):
            for part in parts[1:]:
                total = _REDUCTIONS[op](total, wide(part))
            return total.astype(mine.dtype)

    Card.in_use.collective("all_reduce", mine.nbytes, group.size, group.nodes, stream)
    view(target, [count], mine.dtype)[...] = group.combine(mine, reduced)


def _all_gather(
    source: int, target: int, count: int, dtype: int, handle: int, stream: int, *_: int
) -> None:
    mine, group = _values(source, count, dtype), _communicators[handle - 1]
    Card.in_use.collective("all_gather", mine.nbytes, group.size, group.nodes, stream)
    view(target, [group.size * count], mine.dtype)[...] = group.combine(mine, np.concatenate)


def _values(address: int, count: int, dtype: int) -> Array:
    if dtype not in _DTYPES:
        refuse("the vendor's collectives do not take this dtype")
    return view(address, [count], _DTYPES[dtype])


# In the order in which plugin.cc numbers them.
_HANDLERS: list[Callable[..., None]] = [_make_identity, _join, _all_reduce, _all_gather]


def register() -> None:
    plugin.load().shared.on_collective = plugin.OnKernel(_on_collective)


def _on_collective(kind: int, address: int) -> None:
    call = plugin.Call.from_address(address)
    try:
        _HANDLERS[kind](*call.words)
        call.done = 1
    except BaseException as error:
        for communicator in _communicators:  # so that no other rank waits for ever
            communicator.close()
        raised = error.naming("a collective") if isinstance(error, RefusedError) else error
        if isinstance(error, EOFError | OSError):
            raised = DeviceError("a collective failed, because another rank has ended")
        plugin.load().fail(raised)
