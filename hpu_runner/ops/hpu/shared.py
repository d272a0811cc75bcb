"""A tile of decode rows that share a prefix, on the card. n: rows in the part. S: its queries."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor

from hpu_runner.forward_meta.meta import SharedTile
from hpu_runner.forward_meta.shapes import SHARED_QUERIES, TileShape
from hpu_runner.ops.hpu.cache import Cache
from hpu_runner.ops.hpu.device import Packet
from hpu_runner.ops.hpu.masks import Opening


class SharedInputs:
    """The tile's inputs. Spare queries repeat the part's first, see one key, and are dropped."""

    def __init__(self, tile: SharedTile, size: int, packet: Packet, cache: Cache) -> None:
        count, strip = tile.opened.shape
        self.shape = TileShape(1, SHARED_QUERIES, strip)
        blocks = np.full(strip, cache.pad_block, np.int32)
        blocks[: len(tile.blocks)] = tile.blocks
        self.read_index = packet.ints(cache.block_index(blocks))
        opened = np.zeros((SHARED_QUERIES, strip), np.int32)
        opened[:count], opened[count:, 0] = tile.opened, 1
        self.opening = Opening(packet, None, opened, cache.block_size)
        pick = np.arange(size, dtype=np.int32)
        pick[tile.rows] = size + np.arange(count)
        self._rows, self._pick = packet.ints(tile.rows, SHARED_QUERIES), packet.ints(pick)

    def take(self, queries: Tensor) -> Tensor:
        """[n, Nq, D] -> [S, Nq, D]"""
        return paddle.index_select(queries, self._rows.tensor)

    def put(self, result: Tensor, own: Tensor) -> Tensor:
        """`result` [n, H], with this tile's rows from `own` [S, H]."""
        return paddle.index_select(paddle.concat([result, own]), self._pick.tensor)
