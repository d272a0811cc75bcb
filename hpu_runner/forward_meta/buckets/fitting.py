"""Fit a bucket plan to recorded traffic, by moving the default plan's token and row sizes.

The strips stay the default's, which are spaced by time. Contexts drift, so strips that were fitted
to some steps would leave the next ones a long way to pad.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from hpu_runner.errors import ConfigError
from hpu_runner.forward_meta.buckets.plan import (
    BucketPlan,
    widest_decode_strip,
    widest_prefill_strip,
)
from hpu_runner.forward_meta.buckets.tiling import Sizes
from hpu_runner.forward_meta.shapes import StepShape

Numbers = NDArray[np.int64]

_TOKEN_GRAIN = 16  # so that mixed steps share their sums, and with them recipes
_QUANTILES = 96  # of the traffic, among which new sizes are chosen
_UNSEEN_SHARE = 0.2  # of the steps to come, taken to be of any size: this keeps the gaps small
_FEWEST_BUCKETS = 3  # the largest prefill size, the largest decode size, and the two mixed
_SCALES = (*(1.02**power for power in range(35, -200, -1)), 0)  # from twice the default's counts


def fit_to_traffic(default: BucketPlan, needs: Numbers, budget: int) -> BucketPlan:
    """At most `budget` buckets, with little padding for `needs` [N, 4], the steps' real shapes.

    With no steps, it is `default` thinned out to the budget.
    """
    if budget < _FEWEST_BUCKETS:
        raise ConfigError(f"a plan takes at least {_FEWEST_BUCKETS} buckets, not {budget}")
    if not len(needs) and len(default.warmup_shapes()) <= budget:
        return default
    tokens, _, rows, _ = needs.T
    token_choices = _choices(tuple(default.prefill), tokens, _TOKEN_GRAIN)
    row_choices = _choices(tuple(default.decode), rows[tokens == 0], 1)
    mixed_choices = _choices(default.mixed_rows, rows[tokens > 0], 1)

    def scaled(scale: float) -> BucketPlan:
        def pick(choices: list[Sizes], usual: int) -> Sizes:
            return choices[min(max(round(usual * scale), 1), len(choices)) - 1]

        mixed = pick(mixed_choices, len(default.mixed_rows))
        row_sizes = sorted({*pick(row_choices, len(default.decode)), *mixed})
        return _resized(default, pick(token_choices, len(default.prefill)), row_sizes, mixed, scale)

    return next(plan for plan in map(scaled, _SCALES) if len(plan.warmup_shapes()) <= budget)


def as_run(plan: BucketPlan, need: StepShape) -> StepShape:
    """The bucket for `need`, with the blocks of all its strips, if rows fill them evenly."""
    tokens, prefill_strip, rows, decode_strip = plan.fit(need)
    return StepShape(
        tokens,
        prefill_strip and need.prefill_blocks + -need.prefill_blocks % prefill_strip,
        rows,
        decode_strip and need.decode_blocks + -need.decode_blocks % decode_strip,
    )


def _resized(
    default: BucketPlan, tokens: Sizes, rows: Sequence[int], mixed: Sizes, scale: float
) -> BucketPlan:
    """Each size has the strips of the default's next size, or with `scale` < 1 a part of them."""
    limits = default.limits

    def thinned(strips: Sizes, top: int) -> Sizes:
        strips = (*(strip for strip in strips if strip < top), top)
        count = min(max(round(len(strips) * scale), 1), len(strips))
        return tuple(strips[(at + 1) * len(strips) // count - 1] for at in range(count))

    prefill: dict[int, Sizes] = {}
    for size in tokens:
        strips = next(strips for usual, strips in default.prefill.items() if usual >= size)
        top = widest_prefill_strip(limits, size)
        if prefill:  # the first must hold the longest request
            top = min(top, max(strips, default=0))
        prefill[size] = thinned(strips, top) if top else ()
    decode = {
        size: thinned(
            next(strips for usual, strips in default.decode.items() if usual >= size),
            widest_decode_strip(limits, size),
        )
        for size in rows
    }
    tiles = {key: thinned(strips, strips[-1]) for key, strips in default.tiles.items()}
    return replace(default, prefill=prefill, decode=decode, mixed_rows=mixed, tiles=tiles)


def _choices(usual: Sizes, values: Numbers, grain: int) -> list[Sizes]:
    """The best 1, 2, 3, ... sizes for rounding `values` up to. Each choice ends as `usual` does."""
    values = np.sort(np.minimum(-(-values[values > 0] // grain) * grain, usual[-1]))
    sizes = np.union1d(usual, values[:: len(values) // _QUANTILES + 1])
    seen = np.searchsorted(values, sizes, side="right") / max(len(values), 1)
    unseen = np.searchsorted(usual, sizes, side="right") / len(usual)
    served = (1 - _UNSEEN_SHARE) * seen + _UNSEEN_SHARE * unseen  # the share that each size holds

    # added[i, j]: the padded total of the values above size i, up to size j.
    added = (served - served[:, None]) * sizes
    added[np.tril_indices(len(sizes))] = np.inf
    paths: list[Sizes] = [(size,) for size in sizes.tolist()]
    totals, choices = served * sizes, []
    for _ in sizes:
        choices.append(paths[-1])
        options = totals[:, None] + added
        totals, before = options.min(axis=0), options.argmin(axis=0)
        paths = [(*paths[at], size) for at, size in zip(before, sizes.tolist(), strict=True)]
    return choices
