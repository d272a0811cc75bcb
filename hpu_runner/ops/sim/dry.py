"""The ranks of a dry run: this process is rank 0, and its collectives are priced but not run."""

from __future__ import annotations

import math
from dataclasses import replace

import paddle
from paddle import Tensor

from hpu_runner.ops.groups import Group, Ranks
from hpu_runner.ops.sim.card import Card


class DryGroup(Group):
    """Ranks that do not exist. Collectives queue on the compute stream, and stop no host."""

    def __init__(self, card: Card, group: Group) -> None:
        super().__init__(group.rank, group.size, group.nodes)
        self._card = card

    def all_reduce(self, x: Tensor) -> None:
        if self.size > 1:
            self._card.collective("all_reduce", _bytes(x), self.size, self.nodes)

    def all_gather(self, x: Tensor) -> Tensor:
        if self.size == 1:
            return x
        self._card.collective("all_gather", _bytes(x), self.size, self.nodes)
        return paddle.empty([self.size * x.shape[0], *x.shape[1:]], x.dtype, device=x.place)


def dry_ranks(layout: Ranks, card: Card) -> Ranks:
    def dry(group: Group) -> Group:
        return DryGroup(card, group)

    return replace(
        layout, tensor=dry(layout.tensor), data=dry(layout.data), world=dry(layout.world)
    )


def _bytes(x: Tensor) -> int:
    return math.prod(x.shape) * x.element_size()
