"""Derive a bucket plan from the limits, and from FastDeploy's bucket variables where set."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from hpu_runner import environment
from hpu_runner.errors import ConfigError
from hpu_runner.forward_meta.buckets.plan import (
    BucketPlan,
    most_decode_rows,
    widest_decode_strip,
    widest_prefill_strip,
    widest_shared_strip,
)
from hpu_runner.forward_meta.buckets.tiling import Sizes
from hpu_runner.forward_meta.shapes import MOST_PAIRS, SHARED_QUERIES, Limits

_LEAST_TOKENS = 32  # and prefill sizes are multiples of it, so that mixed steps share their sums
_MOST_QUERIES = 1024  # a longer chunk is cut, which also leaves out much of its own future
_SHORT_TILES = (16, 24, 48, 80)  # for short rows on long contexts
_SEGMENTS, _SEGMENT = (4, 8, 16), 128  # tiles for many rows of like lengths
_LEAST_KEYS = 256  # prefill strips differ by this many positions or more
_LONG_KEYS = 4096  # below this, padded keys cost little beside the rest of a layer
_WIDE_KEYS = 16384  # above this, a shared strip is much of a decode step
# Reading a layer's weights takes as long as decoding over this many positions, in a model 4,096
# wide. So a decode step's time grows as this plus its positions, and strips are spaced by that.
_WEIGHTS_AS_POSITIONS = 65536
_FEWEST_ROWS = 8  # fewer take as long: reading the weights is all of it
_FEWEST_SHARING = 4  # rows, for which reading a shared prefix once can pay
_MOST_BUCKETS = 100_000
_MOST_SHAPES = 1000  # of attention, each of which is one recipe where it is fused
_MOST_RECIPES = 2050  # for a Llama: five minutes of warmup, by the simulator's central figures
_FINE_TOKENS = 2048  # a larger step mostly fills the budget, so few sizes lie between


class _Steps(NamedTuple):
    """FastDeploy's variables. BATCH_STEP_PREFILL is not one: prefill rows are packed."""

    tokens: int | None
    context: int | None
    rows: int | None
    blocks: int | None


def plan_buckets(
    limits: Limits, environ: Mapping[str, str], most_shapes: int = _MOST_SHAPES
) -> BucketPlan:
    """The finest plan with at most `most_shapes` of attention, or failing that the coarsest."""
    steps = _Steps(
        environment.TOKEN_STEP.read(environ),
        environment.CONTEXT_STEP.read(environ),
        environment.ROW_STEP.read(environ),
        environment.BLOCK_STEP.read(environ),
    )
    tokens, rows = _token_sizes(limits, steps.tokens), _row_sizes(limits, steps.rows)
    tiles = _tile_sizes(limits, tokens, stepped=bool(steps.tokens))
    widest_decode = {size: widest_decode_strip(limits, size) for size in rows}
    stepped = ((tiles.values(), steps.context), (widest_decode.values(), steps.blocks))
    if sum(sum(widest) // step for widest, step in stepped if step) > _MOST_BUCKETS:
        raise ConfigError(
            f"these steps make over {_MOST_BUCKETS:,} buckets; "
            "raise or unset CONTEXT_BLOCK_STEP_PREFILL and BLOCK_STEP_DECODE"
        )

    mixed_rows = _up_to((_at_least(rows, size) for size in _quarters(rows[-1])), rows[-1])
    outputs = _up_to(_doublings(_FEWEST_ROWS, limits.max_output_rows), limits.max_output_rows)
    if not (steps.tokens or steps.rows):  # whoever sets them has chosen a longer warmup
        most_shapes = min(most_shapes, _MOST_RECIPES - _other_recipes(tokens, mixed_rows, outputs))
    for per_doubling in (8, 6, 4, 2, 1):
        strips = {
            key: _multiples(steps.context, top)
            if steps.context
            else _prefill_strips(limits, key, top, per_doubling)
            for key, top in tiles.items()
        }
        decode = {
            size: _multiples(steps.blocks, top)
            if steps.blocks
            else _decode_strips(limits, size, top, 2 * per_doubling)
            for size, top in widest_decode.items()
        }
        chosen = ((strips.values(), steps.context), (decode.values(), steps.blocks))
        if sum(len(each) for part, step in chosen if not step for each in part) <= most_shapes:
            break
    prefill = {size: strips.pop((1, size), ()) for size in tokens}
    return BucketPlan(
        limits,
        prefill,
        decode,
        mixed_rows,
        outputs,
        tiles=strips,
        shared=_shared_strips(limits, per_doubling),
        warmup_model_len=environment.WARMUP_MODEL_LEN.read(environ),
        warmup_prefill_rows=environment.WARMUP_PREFILL_ROWS.read(environ),
    )


def _token_sizes(limits: Limits, step: int | None) -> Sizes:
    top = limits.max_num_batched_tokens
    if step:
        return _up_to(range(limits.block_size, top, step), top)
    fine = (size for size in _ladder(128, _FINE_TOKENS, 8) if size > _MOST_QUERIES)
    return _up_to([*_ladder(_LEAST_TOKENS, top, 4), *fine], top)


def _other_recipes(tokens: Sizes, mixed_rows: Sizes, outputs: Sizes) -> int:
    """About how many a Llama compiles beside attention's: for each size, sum and pair of sizes."""
    sums = {size + rows for size in tokens for rows in (0, *mixed_rows)}
    return 5 * len(sums) + len(tokens) * (6 + len(mixed_rows)) + 55 * len(outputs) + 200


def _tile_sizes(limits: Limits, tokens: Sizes, *, stepped: bool) -> dict[tuple[int, int], int]:
    """The widest strip of each (segments, queries). `stepped` keeps to the part's own sizes."""
    keys = [(1, size) for size in tokens if size <= max(_MOST_QUERIES, tokens[0])]
    if not stepped and limits.max_model_len > _LONG_KEYS // 2:
        keys += [(1, size) for size in _SHORT_TILES if size < tokens[-1]]
    if not stepped or _SEGMENT in tokens:
        most = min(tokens[-1] // _SEGMENT, limits.max_num_seqs)
        keys += [(count, _SEGMENT) for count in _SEGMENTS if count <= most]
    widest = {}
    for segments, queries in sorted(keys):
        top = widest_prefill_strip(limits, queries)
        if (segments, queries) != (1, tokens[0]):  # which must hold the longest request
            top = min(top, MOST_PAIRS // (segments * queries * limits.block_size))
        if top:
            widest[segments, queries] = top
    return widest


def _prefill_strips(limits: Limits, key: tuple[int, int], top: int, per_doubling: int) -> Sizes:
    (segments, queries), size = key, limits.block_size
    step, long = -(-_LEAST_KEYS // size), _LONG_KEYS // size
    strips = [strip for strip in _ladder(step, top, min(per_doubling, 2)) if strip <= long // 2]
    if queries in _SHORT_TILES:  # a short context does as well in a tile of the next size
        strips = strips[-1:]
    strips += [s for s in _ladder(step, top, min(per_doubling, 4)) if long // 2 < s <= long]
    if 1 < segments < _SEGMENTS[-1]:  # rare, and a tile for each row costs little more
        per_doubling = min(per_doubling, 2)
    strips += [strip for strip in _ladder(step, top, per_doubling) if strip > long]
    own = -(-queries // size)
    return _up_to([*(strip for strip in strips if strip >= own), *[own] * (segments > 1)], top)


def _decode_strips(limits: Limits, rows: int, top: int, per_doubling: int) -> Sizes:
    base, strips = _WEIGHTS_AS_POSITIONS / limits.block_size, [0]
    while strips[-1] < top:
        strips.append(strips[-1] + max(int((base + strips[-1]) * (2 ** (1 / per_doubling) - 1)), 1))
    return _up_to((strip for strip in strips if strip > rows // 2), top)


def _shared_strips(limits: Limits, per_doubling: int) -> Sizes:
    """Those of the shortest prefill tile, whose recipes they share, and closer ones beyond."""
    if limits.max_model_len <= _LONG_KEYS // 2 or most_decode_rows(limits) < _FEWEST_SHARING:
        return ()
    top, step = widest_shared_strip(limits), -(-_LEAST_KEYS // limits.block_size)
    close = [s for s in _ladder(step, top, 2 * per_doubling) if s * limits.block_size > _WIDE_KEYS]
    return _up_to([*_prefill_strips(limits, (1, SHARED_QUERIES), top, per_doubling), *close], top)


def _row_sizes(limits: Limits, step: int | None) -> Sizes:
    """Few, since idle rows cost next to nothing until a step is bound by arithmetic."""
    top = most_decode_rows(limits)
    if step:  # FastDeploy takes the nearer of the next multiple and the next power of two
        return _up_to([*_doublings(1, top), *range(step, top, step)], top)
    return _up_to([_FEWEST_ROWS, *_quarters(top)], top)


def _quarters(top: int) -> Sizes:
    """The decode sizes beside a prefill. Each one multiplies the prefill's."""
    return _multiples(max(1 << (-(-top // 4) - 1).bit_length(), 16), top)


def _at_least(sizes: Sizes, need: int) -> int:
    return next(size for size in sizes if size >= need)


def _ladder(step: int, top: int, per_doubling: int) -> Sizes:
    """Sizes at equal distances within each doubling, all multiples of `step`."""
    sizes = (
        size + size * part // per_doubling // step * step
        for size in _doublings(step, top)
        for part in range(per_doubling)
    )
    return _up_to(sizes, top)


def _doublings(first: int, top: int) -> list[int]:
    return [first << shift for shift in range((top // first).bit_length())]


def _multiples(step: int, top: int) -> Sizes:
    return _up_to(range(step, top, step), top)


def _up_to(sizes: Iterable[int], top: int) -> Sizes:
    return (*sorted({size for size in sizes if size < top}), top)
