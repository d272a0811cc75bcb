"""Groups of ranks in separate processes. A Gaudi's tensors go through its plugin's collectives,
and everything that is in host memory through the mesh.
"""

from __future__ import annotations

import ctypes
import itertools
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.base import core

from hpu_runner import environment
from hpu_runner.errors import DeviceError
from hpu_runner.forward_meta.meta import Floats, Ints
from hpu_runner.ops.groups import Group, Ranks, free_port
from hpu_runner.ops.mesh import Mesh
from hpu_runner.ops.sim.card import Card
from hpu_runner.ops.sim.plugin import DEVICE_TYPE as SIM_DEVICE_TYPE

_STORE_SECONDS = 300
_TRIAL_VALUES = 2**12
_card_groups = itertools.count(1_000_000)  # a host engine numbers its own groups from 0


def connect_groups(layout: Ranks, mesh: Mesh, backend: str) -> Ranks:
    """`layout`, with collectives that reach the other ranks."""
    size, stride = layout.world.size, layout.tensor.size
    first = layout.data.rank * stride

    def joined(group: Group, members: range) -> Group:
        if len(members) == 1:
            return Group()
        if backend == "hpu":
            return _CardGroup(mesh, members, group.nodes, "intel_hpu")
        if backend != "sim":
            return HostGroup(mesh, members, group.nodes)
        # Only on request, since Paddle's group listens on all interfaces until the process ends.
        if environment.SIM_PROCESS_GROUP.read():
            return _CardGroup(mesh, members, group.nodes, SIM_DEVICE_TYPE)
        return _SimGroup(mesh, members, group.nodes)

    world = joined(layout.world, range(size))
    return replace(
        layout,
        world=world,
        tensor=world if stride == size else joined(layout.tensor, range(first, first + stride)),
        data=world if stride == 1 else joined(layout.data, range(layout.tensor.rank, size, stride)),
    )


class HostGroup(Group):
    """A group whose tensors are in host memory: a CPU's, or the simulated card's."""

    def __init__(self, mesh: Mesh, members: range, nodes: int) -> None:
        super().__init__(members.index(mesh.rank), len(members), nodes)
        self._mesh, self._members = mesh, members

    def all_reduce(self, x: Tensor) -> None:
        """Adds in rank order, so a value's sum is the same on every rank and in every batch."""
        values = _memory_of(x)
        first, *others = self._gather(values)
        values[:] = sum(others, first.astype(np.float32, copy=False))

    def all_gather(self, x: Tensor) -> Tensor:
        gathered = _room_for(self.size, x)
        np.concatenate(self._gather(_memory_of(x.contiguous())), out=_memory_of(gathered))
        return gathered

    def host_max(self, values: Ints) -> Ints:
        largest: Ints = np.max(self._gather(values), axis=0)
        return largest

    def broadcast(self, text: str) -> str:
        return self._mesh.all_gather(self._members, text.encode())[0].decode()

    def wait_for_all(self) -> None:
        self._mesh.all_gather(self._members, b"")

    def close(self) -> None:
        self._mesh.close()

    def _gather(self, mine: NDArray[Any]) -> list[NDArray[Any]]:
        parts = self._mesh.all_gather(self._members, mine.tobytes())
        if any(len(part) != mine.nbytes for part in parts):
            self._mesh.fail("the ranks are out of step; they must all get the same calls")
        return [np.frombuffer(part, mine.dtype).reshape(mine.shape) for part in parts]


class _SimGroup(HostGroup):
    """A group of simulated cards, whose collectives are priced as those of `_CardGroup` are."""

    def all_reduce(self, x: Tensor) -> None:
        Card.in_use.collective("all_reduce", _memory_of(x).nbytes, self.size, self.nodes)
        super().all_reduce(x)

    def all_gather(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        Card.in_use.collective("all_gather", _memory_of(x).nbytes, self.size, self.nodes)
        return super().all_gather(x)


class _CardGroup(HostGroup):
    """A group of Gaudis. It is made directly, because `init_parallel_env` would change the default
    device and the default group of the engine that embeds the runner.
    """

    def __init__(self, mesh: Mesh, members: range, nodes: int, device_type: str) -> None:
        super().__init__(mesh, members, nodes)
        os.environ["PADDLE_TRAINER_ID"] = str(mesh.rank)  # Paddle's process groups read it
        # Paddle never frees a group's number, so it must be new to every member.
        number = int(self.host_max(np.array([next(_card_groups)], np.int32))[0])
        while next(_card_groups) < number:
            pass
        host, port = self.broadcast(f"{mesh.host} {free_port(mesh.host)}").split()
        try:
            # The store listens on all interfaces, whatever the address. A world size of 0 keeps
            # it from waiting for the others.
            store = core.TCPStore(host, int(port), self.rank == 0, 0, _STORE_SECONDS)
            self._cards = core.ProcessGroupCustom.create(
                store, device_type, self.rank, self.size, number
            )
        except (RuntimeError, OSError, ValueError) as error:
            mesh.fail(_first_words(error))

    def all_reduce(self, x: Tensor) -> None:
        self._run(self._cards.all_reduce_on_calc_stream, x, core.ReduceOp.SUM)

    def all_gather(self, x: Tensor) -> Tensor:
        gathered = _room_for(self.size, x)
        self._run(self._cards.all_gather_into_tensor_on_calc_stream, gathered, x)
        return gathered

    def check_links(self, upload: Callable[[Floats], Tensor]) -> None:
        """The vendor's plugin only prints the errors of Intel's library, and reports success."""
        if self.nodes == 1:
            return
        ones = upload(np.ones(_TRIAL_VALUES, np.float32))
        self.all_reduce(ones)
        if self.host_max(np.array([(ones.numpy() != self.size).any()], np.int32))[0]:
            raise DeviceError(
                f"a trial sum over the cards of {self.nodes} nodes came out wrong. Look for HCCL's "
                "errors above, and check the cards' scale-out ports and HCCL_SOCKET_IFNAME"
            )

    def _run(self, collective: Callable[..., Any], *arguments: object) -> None:
        """On the compute stream. On another, Paddle would ask after an event, and since the
        plugin cannot answer, stop the host until the card had caught up."""
        try:
            collective(*arguments)
        except (RuntimeError, OSError, ValueError) as error:
            self._mesh.fail(_first_words(error))


def _first_words(error: Exception) -> str:
    return f"communication failed ({str(error).strip()[:200]})"


def _room_for(count: int, x: Tensor) -> Tensor:
    return paddle.empty([count * x.shape[0], *x.shape[1:]], x.dtype, device=x.place)


def _memory_of(x: Tensor) -> NDArray[Any]:
    """Contiguous `x` as a flat array. A copy through Paddle would count as a simulated card's."""
    name = str(x.dtype).removeprefix("paddle.")
    dtype = np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
    memory: Any = (ctypes.c_char * (int(x.size) * dtype.itemsize)).from_address(x.data_ptr())
    memory.owner = x
    return np.frombuffer(memory, dtype)
