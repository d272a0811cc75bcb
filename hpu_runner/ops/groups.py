"""The ranks that a model is spread over, as models and back ends see them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from paddle import Tensor

    from hpu_runner.forward_meta.meta import Ints


class Group:
    """Ranks that run collectives together. This base is the group of one."""

    rank: int = 0
    size: int = 1

    def all_reduce(self, x: Tensor) -> None:
        """Replace contiguous `x`, in place, by its sum over the ranks."""

    def all_gather(self, x: Tensor) -> Tensor:
        """[n, ...] on each rank -> [size * n, ...], in rank order."""
        return x

    def host_max(self, values: Ints) -> Ints:
        """The elementwise maximum of a small host array over the ranks. Leaves the device alone."""
        return values


@dataclass(frozen=True)
class Ranks:
    """World rank = data rank * tensor size + tensor rank."""

    tensor: Group = field(default_factory=Group)  # share requests; split heads, MLP and vocabulary
    data: Group = field(default_factory=Group)  # same tensor rank, other requests
    world: Group = field(default_factory=Group)
    expert_parallel: bool = False  # whole experts over `world`, not slices of each over `tensor`
