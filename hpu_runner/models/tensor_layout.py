"""Where a checkpoint keeps each tensor, which it may have renamed, transposed or fused."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class Place(NamedTuple):
    """A stored tensor, and the run of its outputs that is wanted."""

    name: str
    before: int = 0  # outputs of the tensors that it is fused with
    after: int = 0
    transposed: bool = False  # stored as [in, out]


class TensorLayout:
    """The usual layout, which has every tensor as it is asked for."""

    def place(self, name: str, outputs: int) -> Place:
        """`outputs` is the length of the first axis of the tensor that is asked for."""
        return Place(name)

    def dtype(self, stored: str) -> str:
        """What the values of a tensor are, whose header says `stored`."""
        return stored


def place_in_fused(name: str, fused: str, parts: Mapping[str, int]) -> Place | None:
    """The place of projection `name`, if it is among the `parts` that `fused` holds.

    `parts` has each one's number of outputs, in the stored order.
    """
    path = name.split(".")
    if len(path) < 2 or path[-2] not in parts:
        return None
    sizes, at = list(parts.values()), list(parts).index(path[-2])
    path[-2] = fused
    return Place(".".join(path), sum(sizes[:at]), sum(sizes[at + 1 :]))
