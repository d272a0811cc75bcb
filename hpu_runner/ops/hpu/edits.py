"""Apply the sampler's sparse tables to [R, V] logits, in pieces of one size.

However many entries a step has, it runs the same recipes. The logits are edited in a flat copy
with spare room at its end, where each padding entry has a place of its own.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import paddle
from paddle import Tensor

from hpu_runner.forward_meta.meta import Ints
from hpu_runner.forward_meta.sampling import SamplingMeta, TokenTable
from hpu_runner.ops.hpu.device import Array, Field, Packet

_ENTRIES_PER_ROW = 256
_LEAST_PIECE = 2048


class Edits:
    """One step's bans, biases and penalties, and the kernels that apply them."""

    def __init__(self, packet: Packet, meta: SamplingMeta) -> None:
        self._packet, self._device = packet, packet.device
        self._rows = len(meta.temperature)
        self._piece = max(_LEAST_PIECE, self._rows * _ENTRIES_PER_ROW)
        self._changes: list[list[Field]] = []

        # Both tables are one form: x * (a if x < 0 else b) + c.
        if meta.bias:
            ones = np.ones_like(meta.bias.values)
            self._changes += self._pieces(meta.bias, ones, ones, meta.bias.values)
        if meta.history:
            rows, counts = self._rows_of(meta.history), meta.history.values
            penalty = meta.repetition_penalty[rows]
            taken = counts * meta.frequency_penalty[rows]
            taken += (counts > 0) * meta.presence_penalty[rows]
            self._changes += self._pieces(meta.history, penalty, 1 / penalty, -taken)

    def apply(self, logits: Tensor) -> Tensor:
        if not self._changes:
            return logits
        rows, vocab = logits.shape
        write = self._device.vendor.index_copy_
        flat = paddle.concat([logits.reshape([-1]), self._device.padding(self._piece)])
        for piece in self._changes:
            index = self._index(piece, vocab)
            if_negative, if_positive, added = (field.tensor for field in piece[2:])
            old = paddle.index_select(flat, index)
            negative = paddle.less_than(old, self._device.number(0.0, rank=1))
            factor = paddle.where(negative, if_negative, if_positive)
            write(flat, index, paddle.add(paddle.multiply(old, factor), added), 0)
        return flat[: rows * vocab].reshape([rows, vocab])

    def _index(self, piece: list[Field], vocab: int) -> Tensor:
        # On the card, since the step is uploaded before the logits, and so V, are known.
        row_starts = paddle.multiply(piece[0].tensor, self._device.number(vocab, "int32", rank=1))
        return paddle.add(row_starts, piece[1].tensor)

    def _rows_of(self, table: TokenTable) -> Ints:
        return np.repeat(np.arange(self._rows, dtype=np.int32), np.diff(table.starts))

    def _pieces(self, table: TokenTable, *values: Array) -> Iterator[list[Field]]:
        """Each is [rows, tokens, *values]. Padding sits in row R, which is the spare room."""
        spare = -len(table.tokens) % self._piece

        def padded(real: Array, padding: Array) -> Array:
            return np.concatenate([real, padding], dtype=real.dtype).reshape(-1, self._piece)

        rows = padded(self._rows_of(table), np.full(spare, self._rows))
        tokens = padded(table.tokens, np.arange(spare))
        columns = [padded(column, np.zeros(spare)) for column in values]
        for at in range(len(rows)):
            yield [
                self._packet.ints(rows[at]),
                self._packet.ints(tokens[at]),
                *(self._packet.floats(column[at]) for column in columns),
            ]
