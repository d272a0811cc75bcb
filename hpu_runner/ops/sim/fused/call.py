"""A call of a fused op whose shapes have been checked. No value has been read yet."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from hpu_runner.ops.sim.arrays import Array, Dtype
from hpu_runner.ops.sim.card import Launch


class Call(NamedTuple):
    """A checked call: its launch, the shapes of its results, and how to compute them."""

    launch: Launch | None  # None where the op returns at once
    dtype: Dtype | tuple[Dtype, ...]  # of the results, or of each
    shapes: Sequence[Sequence[int]]  # of the results; none if it returns what it has written to
    compute: Callable[[], Sequence[Array]]  # in any float dtype and any shape of the right size
    unset: Sequence[tuple[Dtype, Sequence[int]]] = ()  # further results, which nothing writes
