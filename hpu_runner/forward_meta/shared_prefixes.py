"""Find decode rows that share a long prefix, so that its blocks are read once for all of them.

The decode op reads each row's blocks for that row alone. Attention under a mask serves several
rows from one list, but gathers it first, so it pays only where enough rows share enough.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpu_runner.forward_meta.meta import Indices, Ints, SharedTile
from hpu_runner.forward_meta.shapes import SHARED_QUERIES

# Costs, in positions that the decode op reads. A gathered position costs 1.5 of those by the
# simulator's central figures, and 3 at the end that is kindest to the decode op. None of that was
# measured, so this is nearer the end at which sharing could lose.
_GATHERED = 2.6
_TILE = 24_000  # its launches, and the weights that they read


class _Group(NamedTuple):
    """Decode rows whose block tables start alike."""

    rows: list[int]
    listed: int  # blocks, each row's counted
    distinct: int


def find_shared(
    tables: Ints, slots: Indices, ends: Ints, strips: Sequence[int], block_size: int
) -> list[SharedTile]:
    """Row r has `ends[r]` positions, in the blocks `tables[slots[r]]`."""
    counts = -(-ends // block_size)
    tiles = []
    for rows, listed, distinct in _packed(_groups(tables, slots, counts, strips[0]), strips[-1]):
        strip = strips[bisect_left(strips, distinct)]
        if (listed - _GATHERED * strip) * block_size > _TILE:
            tiles.append(_tile(tables, np.array(rows), slots, ends, strip, block_size))
    return tiles


def _groups(tables: Ints, slots: Indices, counts: Ints, least: int) -> list[_Group]:
    """Rows that have `least` blocks and most of their own in common, where that pays."""
    rows = np.flatnonzero(counts > least)
    keys = tables[slots[rows], least - 1].tolist()
    if len(keys) - len(set(keys)) < _GATHERED - 1:  # the usual case, found quickly
        return []
    lists = tables[slots[rows], : counts.max()]
    # Sorted, each row has the most in common with a neighbour.
    order = np.argsort(lists.view(f"S{4 * lists.shape[1]}")[:, 0])
    rows, lists, counts = rows[order], lists[order], counts[rows[order]]
    same = lists[1:] == lists[:-1]
    same &= np.arange(same.shape[1]) < np.minimum(counts[1:], counts[:-1])[:, None] - 1
    common = [0, *same.argmin(axis=1).tolist()]

    groups: list[_Group] = []
    for row, count, shared in zip(rows.tolist(), counts.tolist(), common, strict=True):
        if 2 * shared < count or len(groups[-1].rows) == SHARED_QUERIES:
            groups.append(_Group([row], count, count))
        else:
            groups[-1] = _joined(groups[-1], _Group([row], count, count - shared))
    return [group for group in groups if group.listed > _GATHERED * group.distinct]


def _joined(a: _Group, b: _Group) -> _Group:
    return _Group(a.rows + b.rows, a.listed + b.listed, a.distinct + b.distinct)


def _packed(groups: list[_Group], widest: int) -> list[_Group]:
    """As few tiles as will do: the largest groups first, each into the first with room."""
    tiles: list[_Group] = []
    for group in sorted(groups, key=lambda group: -len(group.rows)):
        for at, tile in enumerate(tiles):
            both = _joined(tile, group)
            if len(both.rows) <= SHARED_QUERIES and both.distinct <= widest:
                tiles[at] = both
                break
        else:
            tiles += [group] * (group.distinct <= widest)
    return tiles


def _tile(
    tables: Ints, rows: Indices, slots: Indices, ends: Ints, strip: int, block_size: int
) -> SharedTile:
    width = -(-int(ends[rows].max()) // block_size)
    seen = np.minimum(ends[rows, None] - np.arange(width) * block_size, block_size)
    queries, columns = np.nonzero(seen > 0)
    blocks, places = np.unique(tables[slots[rows][queries], columns], return_inverse=True)
    opened = np.zeros((len(rows), strip), np.int32)
    opened[queries, places] = seen[queries, columns]
    return SharedTile(rows, blocks, opened)
