"""The input builder: lays a pass's rows out on the token axis, and pads them to a bucket."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hpu_runner.forward_meta.meta import (
    BlockView,
    Bools,
    ForwardMeta,
    Indices,
    Ints,
    Part,
    SharedTile,
    Sharing,
)
from hpu_runner.forward_meta.shapes import StepShape, Tile, TileShape, Tiling
from hpu_runner.forward_meta.shared_prefixes import find_shared

_NONE: Ints = np.empty(0, np.int32)


@dataclass(slots=True)
class Tables:
    """What the builder reads of the requests, by slot. S: slots. G: cache groups."""

    token_ids: Ints  # [S, max_model_len]
    block_tables: Ints  # [G, S, max_blocks_per_seq]
    block_size: int
    pad_block: int
    windows: tuple[int | None, ...] = ()  # [G], or empty if no group has one


class Rows(NamedTuple):
    """Runs of tokens: row r is `counts[r]` positions of request `slots[r]`, from `starts[r]`."""

    slots: Indices = _NONE.astype(np.intp)
    starts: Ints = _NONE
    counts: Ints = _NONE

    def where(self, chosen: Bools) -> Rows:
        return Rows(self.slots[chosen], self.starts[chosen], self.counts[chosen])

    def block_counts(self, block_size: int) -> Ints:
        return (self.starts + self.counts + (block_size - 1)) // block_size

    def total_blocks(self, block_size: int) -> int:
        return int(np.add.reduce(self.block_counts(block_size)))

    def within(self, window: int | None, block_size: int) -> Rows:
        """These rows, with positions counted from the first block that their queries can see."""
        if window is None:
            return self
        unseen = np.maximum(self.starts - (window - 1), 0) // block_size * block_size
        return Rows(self.slots, self.starts - unseen, self.counts)

    def token_by_token(self) -> Rows:
        """A row for each token. As decode rows they are right too, since writes precede reads."""
        slots = np.repeat(self.slots, self.counts)
        positions = np.repeat(self.starts - _starts_of(self.counts), self.counts)
        positions += np.arange(len(slots), dtype=np.int32)
        return Rows(slots, positions, np.ones(len(slots), np.int32))


def needed_shape(
    prefill: Rows, decode: Rows, block_size: int, window: int | None = None
) -> StepShape:
    """`window` is the widest of the cache groups', which is the first's."""

    def blocks(rows: Rows) -> int:
        return rows.within(window, block_size).total_blocks(block_size) if len(rows.slots) else 0

    tokens, decoded = sum(prefill.counts.tolist()), sum(decode.counts.tolist())
    return StepShape(tokens, blocks(prefill), decoded, blocks(decode))


def build_forward_meta(
    tables: Tables,
    prefill: Rows,
    decode: Rows,
    shape: StepShape,
    tiling: Tiling | None = None,
    *,
    causal: bool = True,
) -> ForwardMeta:
    """`shape` is the bucket: `needed_shape` itself, or anything that `Buckets.fit` makes of it.

    Without `tiling`, every strip has the bucket's length and holds whole rows. `causal` says that
    no query sees a later key, so that a tile can leave out the blocks after its last query.
    """
    size, tokens, groups = tables.block_size, shape.tokens, len(tables.block_tables)
    cache_slots = np.empty((groups, tokens), np.int32)
    cache_slots.fill(tables.pad_block * size)
    meta = ForwardMeta(
        prefill=_absent(groups),
        decode=_absent(groups),
        token_ids=np.zeros(tokens, np.int32),
        positions=np.zeros(tokens, np.int32),
        cache_slots=cache_slots,
        seq_lens_encoder=np.zeros(len(tables.token_ids), np.int32),
    )
    if shape.prefill_tokens:
        starts, each = _starts_of(prefill.counts), prefill.token_by_token()
        _place_tokens(meta, tables, 0, each)
        opens_block = each.starts % size == 0
        opens_block[starts] = True
        meta.seq_lens_encoder[prefill.slots] = prefill.counts

        def lay_out_prefill(rows: Rows) -> _Layout:
            strip = shape.prefill_blocks
            if tiling:
                lists = rows.starts.tolist(), rows.counts.tolist()
                if tiles := tiling.cut(*lists, shape.prefill_tokens, causal=causal):
                    return _in_tiles(rows, tiles, size, causal)
                if rows is not prefill:  # a window's list is shorter
                    need = shape._replace(prefill_blocks=rows.total_blocks(size) or 1)
                    strip = tiling.fit(need).prefill_blocks
            return _in_strips(rows, size, shape.prefill_tokens, strip)

        written = cache_slots[:, opens_block.nonzero()[0]] // size
        meta.prefill = _part(
            tables, prefill, starts, lay_out_prefill, written, shape.prefill_tokens
        )
        meta.prefill.total_batch = len(prefill.slots)
    if shape.decode_rows:
        starts = _starts_of(decode.counts)
        has_drafts = len(starts) and starts.item(-1) + decode.counts.item(-1) > len(starts)
        each = decode.token_by_token() if has_drafts else decode
        _place_tokens(meta, tables, shape.prefill_tokens, each)

        def last_strip(blocks: int) -> int:
            need = shape._replace(decode_blocks=blocks)
            return tiling.fit(need).decode_blocks if tiling else shape.decode_blocks

        def lay_out_decode(rows: Rows) -> _Layout:
            whole = rows is decode
            strip = shape.decode_blocks if whole else last_strip(rows.total_blocks(size) or 1)
            return _in_strips(rows, size, shape.decode_rows, strip, last_strip)

        written = cache_slots[:, shape.prefill_tokens :] // size
        meta.decode = _part(tables, decode, starts, lay_out_decode, written, shape.decode_rows)
        sees_all = causal and groups == 1 and not any(tables.windows)
        if tiling and sees_all and (shared := _shared(tables, decode, tiling)):
            alone = np.ones(len(starts), np.bool_)
            alone[np.concatenate([tile.rows for tile in shared])] = False
            rest = decode.where(alone)
            part = _part(tables, rest, starts[alone], lay_out_decode, written, shape.decode_rows)
            meta.decode.sharing = Sharing(shared, part)
    return meta


def _shared(tables: Tables, rows: Rows, tiling: Tiling) -> list[SharedTile]:
    if not tiling.shared:
        nobody = _NONE.astype(np.intp)
        return [SharedTile(nobody, _NONE, _NONE.reshape(0, strip)) for strip in tiling.idle_shared]
    ends = rows.starts + rows.counts
    return find_shared(tables.block_tables[0], rows.slots, ends, tiling.shared, tables.block_size)


@cache
def _absent(groups: int) -> Part:
    views = (BlockView(_NONE, _NONE, _NONE, _NONE, (), _NONE, _NONE),) * groups
    return Part(_NONE, _NONE, _NONE, _NONE, _NONE, views, 0, 0, 0)


def _starts_of(counts: Ints) -> Ints:
    starts: Ints = np.add.accumulate(counts, dtype=np.int32) - counts
    return starts


def _place_tokens(meta: ForwardMeta, tables: Tables, at: int, tokens: Rows) -> None:
    """Fill the per-token arrays from `at` on. Each row of `tokens` is one token."""
    slots, real = tokens.slots, slice(at, at + len(tokens.slots))
    positions = tokens.starts.astype(np.intp)
    columns, offsets = np.divmod(positions, tables.block_size)
    meta.token_ids[real] = tables.token_ids[slots, positions]
    meta.positions[real] = tokens.starts
    for group in range(len(tables.block_tables)):
        blocks = tables.block_tables[group][slots, columns]
        meta.cache_slots[group, real] = blocks * tables.block_size + offsets


class _Layout(NamedTuple):
    """Where a part's blocks go in its block list. See `BlockView`."""

    tiles: Sequence[Tile]
    length: int
    run_starts: Ints
    run_tokens: Ints
    run_blocks: Ints
    run_rows: Indices | None = None  # None if each row is one run


def _part(
    tables: Tables,
    rows: Rows,
    token_starts: Ints,
    lay_out: Callable[[Rows], _Layout],
    written: Ints,  # [G, any] each group's `block_indices`
    tokens: int,
) -> Part:
    views: list[BlockView] = []
    for window, alike in groupby(tables.windows or (None,) * len(written)):
        groups = slice(len(views), len(views) + len(list(alike)))
        seen = rows.within(window, tables.block_size)
        firsts = (rows.starts - seen.starts) // tables.block_size if window else None
        views += _views(tables, groups, rows.slots, firsts, lay_out(seen), written)
    return Part(
        slots=rows.slots.astype(np.int32),
        token_starts=token_starts,
        token_counts=rows.counts,
        context_lens=rows.starts,
        source_lens=np.zeros(len(rows.slots), np.int32),
        blocks=tuple(views),
        strip=max(tile.shape.strip for tile in views[0].tiles),
        num_tokens=tokens,
        total_batch=tokens,
    )


def _views(
    tables: Tables,
    groups: slice,  # of one window
    slots: Indices,
    firsts: Ints | None,
    layout: _Layout,
    written: Ints,
) -> list[BlockView]:
    starts, counts, run_firsts = layout.run_starts, layout.run_blocks, firsts
    if layout.run_rows is not None:  # a row's last run lists all its blocks
        last = np.searchsorted(layout.run_rows, np.arange(len(slots)), side="right") - 1
        slots, starts, counts = slots[layout.run_rows], starts[last], counts[last]
        run_firsts = None if firsts is None else firsts[layout.run_rows]
    lists = _end_to_end(tables.block_tables[groups], slots, run_firsts, layout.run_blocks)
    return [
        BlockView(
            starts, counts, _block_list(lists[at], layout, tables.pad_block), written[group],
            layout.tiles, layout.run_starts, layout.run_tokens, firsts,
        )
        for at, group in enumerate(range(groups.start, groups.stop))
    ]  # fmt: skip


@lru_cache(maxsize=4)
def _staircase(width: int) -> Bools:
    """[width + 1, width]: row n starts with n trues. Copying rows beats comparing each entry."""
    return sliding_window_view(np.arange(2 * width) < width, width)[::-1]


def _end_to_end(block_tables: Ints, slots: Indices, firsts: Ints | None, counts: Ints) -> Ints:
    """[G, sum of counts] the runs' blocks, from the columns `firsts` on (None: from the start)."""
    if firsts is None and len(block_tables) == 1:
        width = int(np.maximum.reduce(counts, initial=0))
        blocks: Ints = block_tables[0][slots, :width][_staircase(width)[counts]][None]
        return blocks
    origins = slots * block_tables.shape[2] + (0 if firsts is None else firsts)
    entries = np.repeat(origins - _starts_of(counts), counts)
    entries += np.arange(len(entries))
    return block_tables.reshape(len(block_tables), -1).take(entries, axis=1)


def _block_list(blocks: Ints, layout: _Layout, pad_block: int) -> Ints:
    if len(blocks) == layout.length:
        return blocks
    listed = np.full(layout.length, pad_block, np.int32)
    if len(layout.tiles) == 1 and layout.run_rows is None:
        listed[: len(blocks)] = blocks
        return listed
    # Runs with no padding between them move together.
    sources = _starts_of(layout.run_blocks)
    shifts = layout.run_starts - sources
    moves = np.flatnonzero(np.diff(shifts, prepend=-1))
    edges = [*sources[moves].tolist(), len(blocks)]
    for at, shift in enumerate(shifts[moves].tolist()):
        listed[edges[at] + shift : edges[at + 1] + shift] = blocks[edges[at] : edges[at + 1]]
    return listed


def _in_strips(
    rows: Rows,
    block_size: int,
    tokens: int,
    strip: int,
    last_strip: Callable[[int], int] | None = None,
) -> _Layout:
    """As many whole rows in each strip as fit. The last of several may be a shorter one."""
    counts = rows.block_counts(block_size)
    ends = np.add.accumulate(counts, dtype=np.int32)
    starts, shape = ends - counts, TileShape(1, tokens, strip)
    if not len(ends) or ends[-1] <= strip:
        tile = Tile(0, int(np.add.reduce(rows.counts)), shape)
        return _Layout([tile], strip, starts, rows.counts, counts)

    edges = [0, *np.add.accumulate(rows.counts).tolist()]
    tiles: list[Tile] = []
    first = length = 0
    while first < len(counts):
        begin = int(ends[first] - counts[first])
        stop = int(np.searchsorted(ends, begin + strip, side="right"))
        assert stop > first, "a bucket's strip must hold the longest request"
        if stop == len(counts) and last_strip:
            shape = TileShape(1, tokens, last_strip(int(ends[-1]) - begin))
        starts[first:stop] += length - begin
        tiles.append(Tile(edges[first], edges[stop], shape))
        first, length = stop, length + shape.strip
    return _Layout(tiles, length, starts, rows.counts, counts)


def _in_tiles(rows: Rows, tiles: Sequence[Tile], block_size: int, causal: bool) -> _Layout:
    """The tiles follow one another along the token axis."""
    positions, counts = rows.starts.tolist(), rows.counts.tolist()
    runs: list[tuple[int, int, int, int]] = []
    row = done = length = 0  # `done` tokens of `row` are in earlier runs
    for first, end, (segments, queries, strip) in tiles:
        for segment in range(segments):
            room, at = min(queries, end - first - segment * queries), length
            while room > 0:
                taken = min(room, counts[row] - done)
                done, room = done + taken, room - taken
                blocks = -(-(positions[row] + (done if causal else counts[row])) // block_size)
                runs.append((at, taken, blocks, row))
                at += blocks
                if done == counts[row]:
                    row, done = row + 1, 0
            length += strip
    starts, tokens, blocks_of, rows_of = np.array(runs, np.int32).reshape(-1, 4).T.copy()
    return _Layout(tiles, length, starts, tokens, blocks_of, rows_of.astype(np.intp))
