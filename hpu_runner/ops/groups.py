"""The ranks that a model is spread over, as models and back ends see them."""

from __future__ import annotations

import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from paddle import Tensor

    from hpu_runner.forward_meta.meta import Floats, Ints


def free_port(host: str = "127.0.0.1") -> int:
    with socket.socket() as probe:
        probe.bind((host, 0))
        return int(probe.getsockname()[1])


class Group:
    """Ranks that run collectives together. This base's collectives serve a group of one."""

    def __init__(self, rank: int = 0, size: int = 1, nodes: int = 1) -> None:
        self.rank, self.size = rank, size
        self.nodes = nodes  # the machines that its ranks are on

    def all_reduce(self, x: Tensor) -> None:
        """Replace contiguous `x`, in place, by its sum over the ranks."""

    def all_gather(self, x: Tensor) -> Tensor:
        """[n, ...] on each rank -> [size * n, ...], in rank order."""
        return x

    def host_max(self, values: Ints) -> Ints:
        """The elementwise maximum of a small host array over the ranks. Leaves the device alone."""
        return values

    def broadcast(self, text: str) -> str:
        """The first rank's `text`."""
        return text

    def wait_for_all(self) -> None:
        """Return once every rank has called this."""

    def check_links(self, upload: Callable[[Floats], Tensor]) -> None:
        """Try a sum, if a failed one would raise no error. Every rank calls this."""

    def close(self) -> None:
        """Cut this rank's connections, those of its other groups too."""


@dataclass(frozen=True)
class Ranks:
    """The groups that one rank is in. World rank = data rank * tensor size + tensor rank."""

    tensor: Group = field(default_factory=Group)  # share requests; split heads, MLP and vocabulary
    data: Group = field(default_factory=Group)  # same tensor rank, other requests
    world: Group = field(default_factory=Group)
    expert_parallel: bool = False  # whole experts over `world`, not slices of each over `tensor`

    @classmethod
    def laid_out(
        cls, rank: int, tensor_size: int, data_size: int, expert_parallel: bool, nodes: int = 1
    ) -> Ranks:
        """One rank's place in each group, with nothing connected yet. Nodes take ranks in order."""
        size, first = tensor_size * data_size, rank - rank % tensor_size

        def group(members: range) -> Group:
            spanned = {member * nodes // size for member in members}
            return Group(members.index(rank), len(members), len(spanned))

        return cls(
            tensor=group(range(first, first + tensor_size)),
            data=group(range(rank % tensor_size, size, tensor_size)),
            world=group(range(size)),
            expert_parallel=expert_parallel,
        )
