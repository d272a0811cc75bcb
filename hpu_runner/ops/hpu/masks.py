"""Masks, which the card expands from one or two small numbers for each block.

It looks them up in a staircase of 0 and -inf. Z: block size.
"""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor

from hpu_runner.forward_meta.meta import Ints
from hpu_runner.ops.hpu.device import Array, Packet, bfloat16


class Lookup:
    """Rows of a table. It takes a power of two and keeps the first, so lengths share a recipe."""

    def __init__(self, packet: Packet, rows: Ints) -> None:
        self.count = rows.size
        self.index = packet.ints(rows, room=1 << (rows.size - 1).bit_length())

    def __call__(self, table: Tensor) -> Tensor:
        return paddle.index_select(table, self.index.tensor)[: self.count]


class Opening:
    """In each of some blocks, the slots from `first` (None is 0) up to `end` are open."""

    def __init__(self, packet: Packet, first: Ints | None, end: Ints, block_size: int) -> None:
        self._device, self._size, self._end = packet.device, block_size, Lookup(packet, end)
        self._first = None if first is None else Lookup(packet, first)

    def bias(self) -> Tensor:
        """-> [blocks, Z] bfloat16: 0 for an open slot, else -inf."""
        device, size = self._device, self._size
        below = device.constant("open below", lambda: _staircase(size, np.less))
        if self._first is None:
            return self._end(below)
        above = device.constant("open from", lambda: _staircase(size, np.greater_equal))
        bias = paddle.add(
            paddle.index_select(below, self._end.index.tensor),
            paddle.index_select(above, self._first.index.tensor),
        )
        return bias[: self._end.count]


def first_keys(positions: Ints, source_lens: Ints | None, window: int | None) -> Ints | None:
    """The first position that each causal query sees, or None if it is always 0."""
    first = None if source_lens is None else np.minimum(source_lens, positions)
    return np.maximum(positions + 1 - window, 0 if first is None else first) if window else first


def _staircase(size: int, is_open: np.ufunc) -> Array:
    """[Z + 1, Z]: row r opens each slot s for which `is_open(s, r)`."""
    opened = is_open(np.arange(size), np.arange(size + 1)[:, None])
    return bfloat16(np.where(opened, np.float32(0), np.float32(-np.inf)))
