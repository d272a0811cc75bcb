"""From a pass's T tokens to its R output rows.

Both ops make the most rows there can be and keep the first R, a view, so that no recipe depends
on both T and R.
"""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor

from hpu_runner.forward_meta.meta import Ints
from hpu_runner.ops.hpu.device import Packet


def _widened(values: Ints, rows: int, fill: int) -> Ints:
    return np.concatenate([values, np.full(max(rows - len(values), 0), fill, np.int32)])


class Gather:
    """Picks rows."""

    def __init__(self, packet: Packet, rows: Ints, most_rows: int) -> None:
        self._count, self._index = len(rows), packet.ints(_widened(rows, most_rows, 0))

    def __call__(self, hidden: Tensor) -> Tensor:
        return paddle.index_select(hidden, self._index.tensor)[: self._count]


class Pool:
    """Averages runs of rows."""

    def __init__(self, packet: Packet, starts: Ints, lengths: Ints, most_rows: int) -> None:
        self._device, self._count = packet.device, len(starts)
        starts = _widened(starts, most_rows, 0)[:, None]
        lengths = _widened(lengths, most_rows, 1)[:, None]
        self._starts, self._ends = packet.ints(starts), packet.ints(starts + lengths)
        self._lengths = packet.floats(lengths)

    def __call__(self, hidden: Tensor) -> Tensor:
        device, lengths = self._device, self._lengths.tensor
        tokens = device.arange(hidden.shape[0]).reshape([1, -1])
        members = paddle.multiply(
            paddle.greater_equal(tokens, self._starts.tensor).cast("float32"),
            paddle.less_than(tokens, self._ends.tensor).cast("float32"),
        )  # [R, T]
        # The matmul would spread a NaN to every row. So it is left out, and the row that had it
        # is divided by zero.
        finite = device.is_finite(hidden)
        clean = paddle.where(finite, hidden, device.zeros(hidden.shape))
        sums = paddle.matmul(members, clean.cast("float32"))
        whole = paddle.equal(paddle.matmul(members, finite.cast("float32")), lengths)
        means = paddle.divide(sums, paddle.multiply(whole.cast("float32"), lengths))
        return means.cast("bfloat16")[: self._count]
