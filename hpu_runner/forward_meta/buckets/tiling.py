"""Cut a prefill part into tiles, of the shapes that a plan has, so that it takes the least time.

One tile for all rows scores every query against every row's keys. A tile for each row pays for
launches. The costs here weigh the two, in pairs of a query and a key, as the simulator prices a
model 4,096 wide. They choose between cuts that are all right, so they need not be exact.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from hpu_runner.forward_meta.shapes import Tile, TileShape

Sizes = tuple[int, ...]

_TILE = 300_000  # its three launches
_JOIN = 200_000  # putting tiles' results together, which one tile for the whole part saves
_KEY = 44  # gathering one key and its value
_QUERY = 950  # its output projection
_FEWEST_QUERIES = 187  # fewer take as long to project: reading the weight is all of it
# A row with this much context may score half as much again as it needs. More counts many times.
_LONG_CONTEXT, _TOLERATED, _EXCESS = 2048, 1.5, 16


class _Piece(NamedTuple):
    """Consecutive tokens that one segment would hold."""

    first: int
    end: int
    blocks: int
    pairs: int  # that its queries need
    long: bool

    def joined(self, other: _Piece) -> _Piece:
        return _Piece(
            self.first, other.end, self.blocks + other.blocks, self.pairs + other.pairs,
            self.long or other.long,
        )  # fmt: skip


class Tiler:
    """Cuts with the shapes of `strips`, which are by (segments, queries in each)."""

    def __init__(self, strips: Mapping[tuple[int, int], Sizes], block_size: int) -> None:
        self._strips, self._block_size = strips, block_size
        self._queries = sorted(queries for segments, queries in strips if segments == 1)
        self._batches = sorted((key for key in strips if key[0] > 1), reverse=True)

    def cut(
        self, starts: Sequence[int], counts: Sequence[int], tokens: int, *, causal: bool
    ) -> list[Tile]:
        """Row r is `counts[r]` tokens from position `starts[r]`. The part is padded to `tokens`."""
        rows = _Rows(starts, counts, self._block_size, causal)
        if not rows.tokens:
            return [Tile(0, 0, self._shape(1, 1, tokens) or TileShape(1, 1, 1))]
        cuts = [self._row_by_row(rows, 0, tokens)]
        whole = rows.piece(0, rows.tokens)
        if shape := self._fitted(1, tokens, whole.blocks):
            cuts.append([(self._cost(shape, whole), Tile(0, rows.tokens, shape))])
        if len(counts) > 1 and (batches := self._in_batches(rows, tokens)):
            cuts.append(batches + self._row_by_row(rows, batches[-1][1].end, tokens))

        def total(cut: list[tuple[float, Tile]]) -> float:
            joins = len(cut) > 1 or cut[0][1].shape.tokens < tokens
            return sum(cost for cost, _ in cut) + _JOIN * joins

        return [tile for _, tile in min(cuts, key=total)]

    def _row_by_row(self, rows: _Rows, first: int, tokens: int) -> list[tuple[float, Tile]]:
        """A tile for each row, or several, but for neighbours that cost less in one."""
        priced: list[tuple[float, _Piece]] = []
        for start, end in rows.from_token(first):
            most = self._most_queries(rows.piece(start, end).blocks, tokens)
            for at in range(start, end, most):
                piece = rows.piece(at, min(at + most, end))
                cost = self._least_cost(piece, tokens)
                if priced and at == start:
                    both = priced[-1][1].joined(piece)
                    if (together := self._least_cost(both, tokens)) <= priced[-1][0] + cost:
                        priced[-1] = together, both
                        continue
                priced.append((cost, piece))
        tiles = []
        for cost, piece in priced:
            shape = self._shape(piece.end - piece.first, piece.blocks, tokens)
            assert shape, "a plan has a tile for the longest request"
            tiles.append((cost, Tile(piece.first, piece.end, shape)))
        return tiles

    def _in_batches(self, rows: _Rows, tokens: int) -> list[tuple[float, Tile]]:
        """The leading tokens as tiles of equal segments, wherever the rows may end."""
        tiles, first = [], 0
        for segments, queries in self._batches:
            size = segments * queries
            while first + size <= tokens and first + size - queries < rows.tokens:
                end = min(first + size, rows.tokens)
                starts = range(first, end, queries)
                blocks = max(rows.piece(at, min(at + queries, end)).blocks for at in starts)
                if not (shape := self._fitted(segments, queries, blocks)):
                    break
                tiles.append((self._cost(shape, rows.piece(first, end)), Tile(first, end, shape)))
                first += size
        return tiles

    def _fitted(self, segments: int, queries: int, blocks: int) -> TileShape | None:
        strips = self._strips.get((segments, queries))
        if not strips or blocks > strips[-1]:
            return None
        return TileShape(segments, queries, strips[bisect_left(strips, blocks)])

    def _shape(self, queries: int, blocks: int, tokens: int) -> TileShape | None:
        """The least with one segment. Its queries are a view of the part's, so no more."""
        for size in self._queries[bisect_left(self._queries, queries) :]:
            if size > tokens:
                break
            if shape := self._fitted(1, size, blocks):
                return shape
        return None

    def _most_queries(self, blocks: int, tokens: int) -> int:
        sizes = reversed(self._queries[: bisect_right(self._queries, tokens)])
        return next(size for size in sizes if self._strips[1, size][-1] >= blocks)

    def _least_cost(self, piece: _Piece, tokens: int) -> float:
        shape = self._shape(piece.end - piece.first, piece.blocks, tokens)
        return self._cost(shape, piece) if shape else math.inf

    def _cost(self, shape: TileShape, piece: _Piece) -> float:
        keys = shape.strip * self._block_size
        pairs = shape.tokens * keys
        excess = max(pairs - _TOLERATED * piece.pairs, 0) if piece.long else 0
        projection = max(shape.tokens, _FEWEST_QUERIES) * _QUERY
        return _TILE + pairs + shape.segments * keys * _KEY + projection + excess * _EXCESS


class _Rows:
    """A part's rows, by where they lie on its token axis."""

    def __init__(
        self, starts: Sequence[int], counts: Sequence[int], block_size: int, causal: bool
    ) -> None:
        self._starts, self._block_size, self._causal = starts, block_size, causal
        self._edges = [0, *accumulate(counts)]
        self.tokens = self._edges[-1]

    def from_token(self, first: int) -> list[tuple[int, int]]:
        """(first, end) of each row's tokens from `first` on."""
        edges = [first, *self._edges[bisect_right(self._edges, first) :]]
        return list(zip(edges, edges[1:], strict=False))  # noqa: RUF007

    def piece(self, first: int, end: int) -> _Piece:
        edges, blocks, pairs, long = self._edges, 0, 0, False
        for row in range(bisect_right(edges, first) - 1, bisect_left(edges, end)):
            origin = self._starts[row] - edges[row]
            low, high = origin + max(first, edges[row]), origin + min(end, edges[row + 1])
            seen = high if self._causal else origin + edges[row + 1]
            blocks += -(-seen // self._block_size)
            pairs += (high - low) * (low + high + 1) // 2
            long |= self._starts[row] >= _LONG_CONTEXT
        return _Piece(first, end, blocks, pairs, long)
