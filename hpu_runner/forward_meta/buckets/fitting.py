"""Fit a bucket plan to recorded traffic.

Padding of different kinds is added up in tokens' worth of work. For a given number of sizes, the
sizes along one axis are chosen exactly, by dynamic programming; the search is over how many
buckets each axis gets.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpu_runner.errors import ConfigError
from hpu_runner.forward_meta.buckets.plan import (
    BucketPlan,
    most_decode_rows,
    widest_decode_strip,
    widest_prefill_strip,
)
from hpu_runner.forward_meta.buckets.planner import plan_buckets
from hpu_runner.forward_meta.buckets.tiling import Sizes
from hpu_runner.forward_meta.shapes import Limits, StepShape

# In a model 4,096 wide, attending to this many keys takes the arithmetic of the token's matmuls.
_KEYS_PER_TOKEN = 6 * 4096
# Decoding is bound by memory: reading this many cached positions counts as one token.
_POSITIONS_PER_TOKEN = 256
_CANDIDATES = 96  # values that one axis chooses from; busier axes are thinned to quantiles
_SIZE_COUNTS = (*range(1, 13), 14, 16, 20, 24, 32, 48, 64, 96)
_FEWEST_BUCKETS = 3  # the largest prefill size, the largest decode size, and the two mixed

Numbers = NDArray[np.int64]


class _Choice(NamedTuple):
    cost: float
    sizes: Sizes


class _Layout(NamedTuple):
    """One part's sizes. `strips[size][n]` is that size's best choice of n + 1 strips."""

    cost: float  # of the padded tokens or rows
    strips: dict[int, list[_Choice]]


def fit_to_traffic(limits: Limits, needs: Mapping[StepShape, int], budget: int) -> BucketPlan:
    """At most `budget` buckets that cover `limits`, with the least padding found for `needs`.

    `needs` counts the steps of each real shape.
    """
    if budget < _FEWEST_BUCKETS:
        raise ConfigError(f"a plan takes at least {_FEWEST_BUCKETS} buckets, not {budget}")
    table = np.array([(*need, count) for need, count in needs.items()], np.int64).reshape(-1, 5)
    tokens, prefill_blocks, rows, decode_blocks, steps = table.T
    most_tokens, most_rows = limits.max_num_batched_tokens, most_decode_rows(limits)
    if tokens.max(initial=0) > most_tokens or rows.max(initial=0) > most_rows:
        raise ConfigError("the traffic has steps larger than these limits allow")
    prefill, decode, mixed = tokens > 0, (rows > 0) & (tokens == 0), (rows > 0) & (tokens > 0)

    prefills = [
        _layout(
            sizes, _rounded(sizes, tokens), tokens, prefill_blocks, steps * prefill,
            lambda size: widest_prefill_strip(limits, size),
            lambda size: size * limits.block_size / _KEYS_PER_TOKEN,
        )
        for sizes in _size_sets(tokens[prefill], steps[prefill], most_tokens, budget // 2)
    ]  # fmt: skip
    default = plan_buckets(limits, {})
    plans = [default] if len(default.warmup_shapes()) <= budget else []
    for beside in _size_sets(rows[mixed], steps[mixed], most_rows, 2):
        decodes = []
        for alone in _size_sets(rows[decode], steps[decode], most_rows, budget):
            sizes = tuple(sorted({*alone, *beside}))
            padded = np.where(mixed, _rounded(beside, rows), _rounded(sizes, rows))
            decodes.append(
                _layout(
                    sizes, padded, rows, decode_blocks, steps * (rows > 0),
                    lambda size: widest_decode_strip(limits, size),
                    lambda _: limits.block_size / _POSITIONS_PER_TOKEN,
                )
            )  # fmt: skip
        options = [
            _spend(prefill, decode, spare)
            for prefill in prefills
            for decode in decodes
            if (spare := budget - _least_buckets(prefill, decode, beside)) >= 0
        ]
        if options:
            _, prefill_part, decode_part = min(options, key=lambda option: option[0])
            plans.append(BucketPlan(limits, prefill_part, decode_part, beside, default.outputs))
    return plans[0] if len(plans) == 1 else min(plans, key=lambda plan: padding_cost(plan, needs))


def padding_cost(plan: BucketPlan, needs: Mapping[StepShape, int]) -> float:
    """The work that `plan` adds to these steps, in tokens' worth."""

    def work(shape: StepShape) -> float:
        keys = shape.prefill_tokens * shape.prefill_blocks / _KEYS_PER_TOKEN
        positions = shape.decode_blocks / _POSITIONS_PER_TOKEN
        return shape.tokens + (keys + positions) * plan.limits.block_size

    return sum(count * (work(as_run(plan, need)) - work(need)) for need, count in needs.items())


def as_run(plan: BucketPlan, need: StepShape) -> StepShape:
    """The bucket for `need`, with the blocks of all its strips, if rows fill them evenly."""
    tokens, prefill_strip, rows, decode_strip = plan.fit(need)
    return StepShape(
        tokens,
        prefill_strip and need.prefill_blocks + -need.prefill_blocks % prefill_strip,
        rows,
        decode_strip and need.decode_blocks + -need.decode_blocks % decode_strip,
    )


def _least_buckets(prefill: _Layout, decode: _Layout, mixed_rows: Sizes) -> int:
    return len(prefill.strips) * (1 + len(mixed_rows)) + len(decode.strips)


def _spend(
    prefill: _Layout, decode: _Layout, spare: int
) -> tuple[float, dict[int, Sizes], dict[int, Sizes]]:
    """Give `spare` more strips to the sizes that gain most. Each one's gains only shrink."""
    curves = [*prefill.strips.values(), *decode.strips.values()]
    gains = [
        (curve[n + 1].cost - curve[n].cost, at)
        for at, curve in enumerate(curves)
        for n in range(len(curve) - 1)
    ]
    extra = [0] * len(curves)
    for _, at in sorted(gains)[:spare]:
        extra[at] += 1
    chosen = [curve[n] for curve, n in zip(curves, extra, strict=True)]
    strips = iter(choice.sizes for choice in chosen)
    return (
        prefill.cost + decode.cost + sum(choice.cost for choice in chosen),
        {size: next(strips) for size in prefill.strips},
        {size: next(strips) for size in decode.strips},
    )


def _layout(
    sizes: Sizes,
    padded: Numbers,
    real: Numbers,
    blocks: Numbers,
    steps: Numbers,
    widest: Callable[[int], int],
    block_cost: Callable[[int], float],
) -> _Layout:
    strips = {}
    for size in sizes:
        own, top = (padded == size) & (steps > 0), widest(size)
        single = own & (blocks <= top)
        several = own & ~single
        # Keys that are no padding count too: each padded token attends to them.
        fixed = (blocks * steps)[own].sum() + (-blocks[several] % top * steps[several]).sum()
        strips[size] = [
            _Choice((cost + float(fixed)) * block_cost(size), choice)
            for cost, choice in _least_padding(blocks[single], steps[single], top)
        ]
    return _Layout(float(((padded - real) * steps).sum()), strips)


def _size_sets(values: Numbers, steps: Numbers, top: int, most: int) -> list[Sizes]:
    choices = [sizes for _, sizes in _least_padding(values, steps, top) if len(sizes) <= most]
    return [sizes for sizes in choices if len(sizes) in _SIZE_COUNTS or sizes is choices[-1]]


def _rounded(sizes: Sizes, values: Numbers) -> Numbers:
    return np.array(sizes, np.int64)[np.searchsorted(sizes, values)]


def _least_padding(values: Numbers, steps: Numbers, top: int) -> Iterator[_Choice]:
    """The best 1, 2, 3, ... sizes that end at `top`, for rounding `values` up to."""
    distinct, inverse = np.unique(values, return_inverse=True)
    seen = np.bincount(inverse, steps, len(distinct)).cumsum()
    candidates = distinct
    if len(distinct) > _CANDIDATES:
        by_steps = np.searchsorted(seen, np.linspace(0, seen[-1], _CANDIDATES // 2))
        by_rank = np.linspace(0, len(distinct) - 1, _CANDIDATES // 2).astype(np.int64)
        candidates = distinct[np.union1d(by_steps, by_rank)]
    candidates = np.union1d(candidates, [top])
    served = np.append(0.0, seen)[np.searchsorted(distinct, candidates, side="right")]

    # added[i, j]: the padded total of the values above candidate i, up to candidate j.
    added = (served - served[:, None]) * candidates
    added[np.tril_indices(len(candidates))] = np.inf
    real, totals = float((values * steps).sum()), served * candidates
    links: list[NDArray[np.intp]] = []
    for _ in candidates:
        path = [len(candidates) - 1]
        for previous in reversed(links):
            path.append(int(previous[path[-1]]))
        yield _Choice(float(totals[-1]) - real, tuple(candidates[path[::-1]].tolist()))
        options = totals[:, None] + added
        links.append(options.argmin(axis=0))
        totals = options.min(axis=0)
