"""Findings about the limit that held a run back: slots, the token budget or the KV cache."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Final

import numpy as np

from hpu_runner.profiling.reports.findings.finding import NOTABLE, Finding, counted
from hpu_runner.profiling.reports.steps import Array, Details, Steps
from hpu_runner.profiling.reports.summary import Data, ratio

MOSTLY: Final = 0.5  # of the steps
_LEAST_STEPS: Final = 20  # fewer can be one burst, which any limit meets
_FULL_CACHE: Final = 0.9
_WASTEFUL: Final = 0.02  # of all tokens, computed again


def _slots(steps: Steps, report: Data) -> Iterator[Finding]:
    if not (details := steps.details) or len(steps) < _LEAST_STEPS:
        return
    # While the cache is full too, more slots would only bring more preemptions.
    full = (details.running >= details.limit("max_num_seqs")) & ~_cache_is_full(details)
    if full.mean() >= MOSTLY:
        yield Finding(
            float(full.mean()),
            f"Every slot was taken in {full.sum():,} of {len(steps):,} steps, so any further "
            f"request had to wait: raise max_num_seqs from {_values(details, 'max_num_seqs')}.",
        )


def budget_is_spent(steps: Steps) -> Array:
    """[N] whether a step ran as many tokens as it may. All False in a short or text log."""
    if not (details := steps.details) or len(steps) < _LEAST_STEPS:
        return np.zeros(len(steps), bool)
    spent: Array = details.real[:, [0, 2]].sum(axis=1) >= details.limit("max_num_batched_tokens")
    return spent


def _budget(steps: Steps, report: Data) -> Iterator[Finding]:
    if steps.details and (spent := budget_is_spent(steps)).mean() >= MOSTLY:
        yield Finding(
            float(spent.mean()),
            f"The token budget was spent in {spent.sum():,} of {len(steps):,} steps, so work was "
            "left waiting: raise max_num_batched_tokens from "
            f"{_values(steps.details, 'max_num_batched_tokens')}. Steps then take longer, which "
            "running requests feel.",
        )


def _cache_is_full(details: Details) -> Array:
    """[N] whether blocks were running out. With room for all slots at full length, none do."""
    blocks = -(-details.limit("max_model_len") // details.limit("block_size"))
    can_run_out = details.kv_total < details.limit("max_num_seqs") * blocks
    full: Array = (details.kv_share >= _FULL_CACHE) & can_run_out
    return full


def _cache(steps: Steps, report: Data) -> Iterator[Finding]:
    if not (details := steps.details):
        return
    work, often = report["work"], float(_cache_is_full(details).mean())
    wasted = ratio(work["recomputed_tokens"] or 0, work["prefill_tokens"] + work["decode_tokens"])
    if wasted >= _WASTEFUL:
        yield Finding(
            max(often, wasted),
            f"Requests were preempted, and {counted(work['recomputed_tokens'], 'token')} "
            f"({wasted:.0%} of all) had to be computed again: raise num_blocks from "
            f"{details.kv_total.min():,}, or lower max_num_seqs.",
        )
    elif often >= NOTABLE:
        yield Finding(
            often,
            f"Requests held over {_FULL_CACHE:.0%} of the KV cache in {often:.0%} of the steps. "
            "Unless they share prefixes, others then wait, or are preempted and computed again: "
            f"raise num_blocks from {details.kv_total.min():,}.",
        )


def _values(details: Details, key: str) -> str:
    return " or ".join(f"{value:,}" for value in sorted({each[key] for each in details.limits}))


RULES: Final = (_slots, _budget, _cache)
