"""The decode op's flat block list, strip by strip. n: rows. W: blocks in a strip. Z: block size."""

from __future__ import annotations

import functools

import numpy as np
import paddle
from paddle import Tensor

from hpu_runner.forward_meta.meta import BlockView, Ints, Part
from hpu_runner.ops.hpu.cache import Cache
from hpu_runner.ops.hpu.device import Field, Packet, bfloat16
from hpu_runner.ops.hpu.masks import Lookup, Opening, first_keys


class BlockStrip:
    """One launch's list. `groups` [W] has each entry's row. Padding has n, which is no row."""

    def __init__(
        self, packet: Packet, cache: Cache, blocks: Ints, groups: Ints, opening: Opening, rows: int
    ) -> None:
        self._device, self._rows = packet.device, rows
        self._blocks, self._groups = packet.ints(blocks), Lookup(packet, groups)
        self._opening, self._packet, self._cache, self._ids = opening, packet, cache, blocks

    @functools.cached_property
    def arguments(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The op's groups [W], blocks [W], mapping [W, n] and bias [W, Z]."""
        rows, groups = self._rows, self._groups
        one_hot = self._device.constant(("one-hot", rows), lambda: bfloat16(np.eye(rows + 1, rows)))
        own = groups.index.tensor[: groups.count]
        return own, self._blocks.tensor, groups(one_hot), self._opening.bias()

    # For decode that is composed.

    @functools.cached_property
    def read_index(self) -> Field:
        return self._packet.ints(self._cache.block_index(self._ids))

    @functools.cached_property
    def membership(self) -> Tensor:
        """[W, n, 1]: 0 where the entry is the row's, else -inf."""
        return paddle.log(self.arguments[2]).reshape([-1, self._rows, 1])


def block_strips(
    part: Part, view: BlockView, packet: Packet, cache: Cache, has_source: bool, window: int | None
) -> list[BlockStrip]:
    size, starts = cache.block_size, view.block_starts.astype(np.intp)
    stops = starts + view.block_counts
    first = None
    begins = first_keys(part.context_lens, part.source_lens if has_source else None, window)
    if begins is not None:  # a block that its row sees nothing of counts as padding
        skipped, slots = np.divmod(begins, size)
        starts += skipped if view.first_columns is None else skipped - view.first_columns
        first = np.zeros_like(view.block_list)
        first[starts] = slots

    # The list is runs of padding and of a row's blocks, in turn.
    edges = np.empty(2 * len(starts) + 2, np.intp)
    edges[0], edges[1:-1:2], edges[2::2], edges[-1] = 0, starts, stops, len(view.block_list)
    lengths = edges[1:] - edges[:-1]
    runs = np.empty((2, len(lengths)), np.int32)
    # Padding keeps its first slot open: a closed block gives NaN, which reaches every row.
    runs[0, ::2], runs[1, ::2] = part.num_tokens, 1
    runs[0, 1::2], runs[1, 1::2] = part.token_starts, size
    groups, end = runs.repeat(lengths, axis=1)
    end[stops - 1] = part.context_lens % size + 1

    strips, at = [], 0
    for tile in view.tiles:
        own = slice(at, at := at + tile.shape.strip)
        opening = Opening(packet, None if first is None else first[own], end[own], size)
        strips.append(
            BlockStrip(packet, cache, view.block_list[own], groups[own], opening, part.num_tokens)
        )
    return strips
