"""Derive a bucket plan from the limits, and from FastDeploy's bucket variables where set."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from hpu_runner.errors import ConfigError
from hpu_runner.forward_meta.buckets.plan import (
    BucketPlan,
    Sizes,
    most_decode_rows,
    widest_decode_strip,
    widest_prefill_strip,
)
from hpu_runner.forward_meta.shapes import Limits

# Most chat turns are this short once their history comes from the prefix cache.
_SHORT_CHUNKS = (32, 64, 96, 128, 160, 192, 224, 256, 320, 384)
_LONG_CHUNK = 512  # from here on there are two sizes for each doubling
_FEWEST_ROWS = 4  # a smaller step takes as long: reading the weights is all of its time
_FEWEST_PREFILL_BLOCKS = 8
_MOST_BUCKETS = 100_000


def plan_buckets(limits: Limits, environ: Mapping[str, str]) -> BucketPlan:
    """BATCH_STEP_PREFILL changes nothing: prefill rows are packed, so they have no batch axis."""
    token_step = _setting(environ, "SEQUENCE_STEP_PREFILL")
    context_step = _setting(environ, "CONTEXT_BLOCK_STEP_PREFILL")
    row_step = _setting(environ, "BATCH_STEP_DECODE")
    block_step = _setting(environ, "BLOCK_STEP_DECODE")
    tokens, rows = _token_sizes(limits, token_step), _row_sizes(most_decode_rows(limits), row_step)
    widest_prefill = {size: widest_prefill_strip(limits, size) for size in tokens}
    widest_decode = {size: widest_decode_strip(limits, size) for size in rows}
    stepped = ((widest_prefill, context_step), (widest_decode, block_step))
    if sum(sum(widest.values()) // step for widest, step in stepped if step) > _MOST_BUCKETS:
        raise ConfigError(
            f"these steps make over {_MOST_BUCKETS:,} buckets; "
            "raise or unset CONTEXT_BLOCK_STEP_PREFILL and BLOCK_STEP_DECODE"
        )

    prefill = {
        size: _multiples(context_step, top) if context_step else _prefill_strips(limits, size, top)
        for size, top in widest_prefill.items()
    }
    decode = {
        size: _multiples(block_step, top) if block_step else _decode_strips(size, top)
        for size, top in widest_decode.items()
    }
    # Beside a prefill a few idle rows cost little, and each size here multiplies the prefill's.
    quarter = next(size for size in rows if 4 * size >= rows[-1])
    return BucketPlan(
        limits,
        prefill,
        decode,
        mixed_rows=_up_to([quarter] if rows[-1] > 16 else [], rows[-1]),
        outputs=_row_sizes(limits.max_output_rows, None),
        warmup_model_len=_setting(environ, "HPU_WARMUP_MODEL_LEN"),
        warmup_prefill_rows=_setting(environ, "MAX_PREFILL_NUM"),
    )


def _setting(environ: Mapping[str, str], name: str) -> int | None:
    text = environ.get(name, "").strip()
    if not text:
        return None
    if not text.isdecimal() or len(text) > 9 or int(text) < 1:
        raise ConfigError(f"{name} must be a positive whole number, not {text!r}")
    return int(text)


def _token_sizes(limits: Limits, step: int | None) -> Sizes:
    top = limits.max_num_batched_tokens
    if step:
        return _up_to(range(limits.block_size, top, step), top)
    long = _doublings(_LONG_CHUNK, top)
    return _up_to([*_SHORT_CHUNKS, *long, *(size * 3 // 2 for size in long)], top)


def _prefill_strips(limits: Limits, tokens: int, top: int) -> Sizes:
    """Few, since padded keys cost little beside padded tokens. The first takes a fresh chunk."""
    first = max(_FEWEST_PREFILL_BLOCKS, -(-tokens // limits.block_size) + 1)
    return _spread(first, top, 3 if tokens < _LONG_CHUNK else 4, least_ratio=2)


def _decode_strips(rows: int, top: int) -> Sizes:
    """Many, since reading the cache is much of a decode step."""
    return _spread(2 * rows, top, 7, least_ratio=1.4)


def _row_sizes(top: int, step: int | None) -> Sizes:
    if step:  # FastDeploy takes the nearer of the next multiple and the next power of two
        return _up_to([*_doublings(1, top), *range(step, top, step)], top)
    return _up_to(_doublings(_FEWEST_ROWS, top), top)


def _doublings(first: int, top: int) -> list[int]:
    return [first << shift for shift in range((top // first).bit_length())]


def _multiples(step: int, top: int) -> Sizes:
    return _up_to(range(step, top, step), top)


def _spread(first: int, top: int, most: int, *, least_ratio: float) -> Sizes:
    """At most `most` sizes from `first` to `top`, at equal ratios."""
    gaps = min(most - 1, max(1, int(math.log(top / first, least_ratio))))
    return _up_to((round(first * (top / first) ** (gap / gaps)) for gap in range(gaps)), top)


def _up_to(sizes: Iterable[int], top: int) -> Sizes:
    return (*sorted({size for size in sizes if size < top}), top)
