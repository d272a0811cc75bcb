"""Ranks on one machine, joined by Paddle's process groups: gloo, or the Gaudi plugin's own.

The groups are made directly rather than by `init_parallel_env`, which would change the default
device and the default group of the engine that embeds the runner.
"""

from __future__ import annotations

import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import paddle
import psutil
from paddle import Tensor
from paddle.base import core

from hpu_runner.errors import ConfigError, DeviceError
from hpu_runner.forward_meta.meta import Ints
from hpu_runner.ops.groups import Group, Ranks, free_port
from hpu_runner.ops.host_tensor import host_tensor

_LOOPBACK = "127.0.0.1"
_JOIN_SECONDS = 300
_POLL_SECONDS = 0.01
_FIRST_GROUP = 1_000_000  # Paddle never frees a group's number, and a host engine has its own
_connections = itertools.count()
_launched_connections = itertools.count()  # these share one store; all ranks count alike


def _is_running(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


class Rendezvous:
    """Paddle's key-value store, through which ranks find each other.

    Rank 0 serves it, and Paddle has it listen on all interfaces whatever the address says.
    Without an `address` it is the store that the launcher's variables describe.
    """

    def __init__(self, layout: Ranks, address: str | None) -> None:
        self._layout, world = layout, layout.world
        self._pids: dict[int, int] = {}
        self._meetings = itertools.count()
        if address is None:
            self._number = next(_launched_connections)
            self._store = core.create_or_get_global_tcp_store()
            return
        host, _, port = address.rpartition(":")
        if not host or not port.isdigit():
            raise ConfigError(f"rendezvous should be host:port, got {address!r}")
        self._number = 0
        with self.guard():
            # A world size of 0 keeps the store from waiting; `connect` does that, and watches.
            self._store = core.TCPStore(host, int(port), world.rank == 0, 0, _JOIN_SECONDS)

    def connect(self, backend: str, pids: dict[int, int] | None = None) -> Ranks:
        """Wait for every rank. Knowing their `pids` lets one that dies early be noticed."""
        layout, self._pids = self._layout, pids or {}
        rank, size, stride = layout.world.rank, layout.world.size, layout.tensor.size
        self.publish(f"pid/{rank}", str(os.getpid()))
        if rank == 0:
            self.publish("first group", str(_FIRST_GROUP + next(_connections) * (2 * size + 1)))
        self.wait_for_all(_JOIN_SECONDS)
        self._pids = {other: int(self.look_up(f"pid/{other}")) for other in range(size)}

        # Paddle's process groups read the first; the second keeps gloo off the network.
        os.environ["PADDLE_TRAINER_ID"] = str(rank)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")

        def joined(group: Group, index: int) -> Group:
            """`index` tells this group from all others in the world."""
            if group.size == 1:
                return group
            identity = int(self.look_up("first group")) + index
            with self.guard():
                store = self._store_for(group, f"port/{index}")
                host = core.ProcessGroupGloo.create(store, group.rank, group.size, identity)
                device: Any = host
                if backend == "hpu":
                    device = core.ProcessGroupCustom.create(
                        store, "intel_hpu", group.rank, group.size, identity
                    )
            return _ProcessGroup(group, host, device, self)

        world = joined(layout.world, 0)
        return replace(
            layout,
            world=world,
            tensor=world if stride == size else joined(layout.tensor, 1 + layout.data.rank),
            data=world if stride == 1 else joined(layout.data, 1 + size + layout.tensor.rank),
        )

    def _store_for(self, group: Group, key: str) -> Any:
        """Gloo groups that share a store read one another's addresses, so each gets its own."""
        if group.rank:
            return core.TCPStore(_LOOPBACK, int(self.look_up(key)), False, 0, _JOIN_SECONDS)
        port = free_port()
        store = core.TCPStore(_LOOPBACK, port, True, 0, _JOIN_SECONDS)
        self.publish(key, str(port))
        return store

    def publish(self, key: str, value: str) -> None:
        with self.guard():
            self._store.set(self._key(key), value)

    def look_up(self, key: str) -> str:
        with self.guard():
            return str(self._store.get(self._key(key)).decode())

    def wait_for_all(self, seconds: float = float("inf")) -> None:
        key, size = self._key(f"meeting/{next(self._meetings)}"), self._layout.world.size
        deadline = time.monotonic() + seconds
        with self.guard():
            arrived = self._store.add(key, 1)
            while arrived < size:
                if self._lost():
                    raise RuntimeError("the ranks did not all meet")
                if time.monotonic() > deadline:
                    raise RuntimeError(f"only {arrived} of {size} ranks came in {seconds} s")
                time.sleep(_POLL_SECONDS)
                arrived = self._store.add(key, 0)

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Word a failure to communicate, naming the rank that is gone if one is."""
        try:
            yield
        except DeviceError:
            raise
        except (RuntimeError, OSError, EOFError, ValueError) as error:
            time.sleep(0.2)  # a dying process closes its sockets first
            cause = self._lost() or f"communication failed ({str(error).strip()[:200]})"
            raise DeviceError(f"rank {self._layout.world.rank} cannot go on: {cause}") from None

    def _lost(self) -> str | None:
        gone = [
            f"{rank} (process {pid})" for rank, pid in self._pids.items() if not _is_running(pid)
        ]
        return f"rank {', '.join(gone)} has ended" if gone else None

    def _key(self, name: str) -> str:
        return f"hpu_runner/{self._number}/{name}"


class _ProcessGroup(Group):
    def __init__(self, place: Group, host: Any, device: Any, rendezvous: Rendezvous) -> None:
        super().__init__(place.rank, place.size)
        self._host, self._device, self._rendezvous = host, device, rendezvous

    def all_reduce(self, x: Tensor) -> None:
        self._run(self._device.all_reduce, x, core.ReduceOp.SUM)

    def all_gather(self, x: Tensor) -> Tensor:
        gathered = paddle.empty([self.size * x.shape[0], *x.shape[1:]], x.dtype, device=x.place)
        self._run(self._device.all_gather_into_tensor, gathered, x)
        return gathered

    def host_max(self, values: Ints) -> Ints:
        x = host_tensor(values.copy())
        self._run(self._host.all_reduce, x, core.ReduceOp.MAX)
        return x.numpy()

    def wait_for_all(self) -> None:
        self._rendezvous.wait_for_all()

    def _run(self, collective: Callable[..., Any], *arguments: object) -> None:
        with self._rendezvous.guard():
            # On a card this orders the compute stream after the collective, and the host goes on.
            collective(*arguments, False).wait()
