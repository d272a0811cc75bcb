"""Two profiles, stage by stage: which differences are changes, and which are noise.

Steps are paired within each shape, so a different mix of traffic is no change. Under two bucket
plans the shapes are what changed, so steps are paired by the work that they had to do.

Neighbouring steps are slow together (a busy core, a clock's frequency), so their scatter
understates the noise. Instead the pairs are cut into a few long stretches, which have to agree.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Final

import numpy as np

from hpu_runner.errors import ConfigError
from hpu_runner.profiling.facts import STAGES
from hpu_runner.profiling.reports.steps import KINDS, Array, Steps, group_rows
from hpu_runner.profiling.reports.summary import VERSION, Data, padding_shares, ratio, work_done

STRETCHES: Final = 8
WHOLE_STEP: Final = "step"
PADDING: Final = "padding"
_SAME_WORKLOAD: Final = 0.02  # how far two runs' tokens may differ
_T_999: Final = 5.408  # Student's t for a 99.9% interval, at STRETCHES - 1 degrees of freedom
_LEAST_SHARE: Final = 0.01  # of the step; a smaller change is none, however sure
_TICK_MS: Final = 1e-4  # the log's resolution
# Counts do not vary from run to run, so any rise in one of these is a change.
_COSTLY: Final = ("host_syncs", "recipes", "cpu_fallbacks", "h2d_copies", "d2h_copies")


def compare_steps(a: Steps, b: Steps, threshold: float) -> Data:
    """What `profile compare --json` prints. `threshold` is the least relative change to count."""
    if {a.sync_mode, b.sync_mode} == {True, False} and not (a.on_host and b.on_host):
        raise ConfigError("only one profile was recorded in sync mode: their stages are not alike")
    if a.details and b.details and bool(a.details.ops) != bool(b.details.ops):
        raise ConfigError("only one profile was recorded with HPU_PROFILE_OPS, which slows it")
    by_work = _pairs_under_two_plans(a, b)
    in_a, in_b = by_work or _pairs_by_shape(a, b)
    whole = _whole_runs(a, b)
    if not len(in_a) and not whole:
        raise ConfigError("the profiles have no shape in common: record the same workload twice")
    padding = {"a": _padding(a, in_a), "b": _padding(b, in_b)} if by_work else None
    # What padding costs the simulator is not what it costs a card.
    untimed = bool(by_work) and (a.simulated or b.simulated)
    times = [] if untimed else list(_times(a, b, in_a, in_b, threshold))
    counts = list(_counts(a, b, in_a, in_b))
    worse = [row["stage"] for row in times if row["verdict"] == "slower"]
    worse += [row["stage"] for row in counts if row["b"] > row["a"]]
    if untimed and padding and set(padding_changes(padding, threshold).values()) == {"more"}:
        worse.append(PADDING)
    return {
        "version": VERSION,
        "steps": {"a": len(a), "b": len(b), "paired": len(in_a)},
        "paired_by": "work" if by_work else "shape",
        "paired_time_share": {
            "a": ratio(a.step_ms[in_a].sum(), a.step_ms.sum()),
            "b": ratio(b.step_ms[in_b].sum(), b.step_ms.sum()),
        },
        "skipped_lines": {"a": a.skipped_lines, "b": b.skipped_lines},
        "sync_mode": {"a": a.sync_mode, "b": b.sync_mode},
        "times_may_shift": any(
            run.sync_mode is False and not (run.on_host or run.simulated) for run in (a, b)
        ),
        "threshold": threshold,
        "times": times,
        "counts": counts,
        "padding": padding,
        "whole_runs": whole,
        "regressions": list(dict.fromkeys(worse)),
    }


def padding_changes(padding: Data, threshold: float) -> dict[str, str]:
    """By size, whether B ran "more" or "fewer" of it than A. Sizes that hardly moved are absent."""
    totals = {size: (a["padded"], padding["b"][size]["padded"]) for size, a in padding["a"].items()}
    return {
        size: "more" if b > a else "fewer"
        for size, (a, b) in totals.items()
        if a != b and abs(b - a) >= threshold * a
    }


def _padding(steps: Steps, chosen: Array) -> Data:
    assert steps.details
    real = steps.details.real[chosen]
    return padding_shares(real.sum(axis=0), np.maximum(steps.shape[chosen, :4], real).sum(axis=0))


def _whole_runs(a: Steps, b: Steps) -> Data | None:
    """Each run's totals, if they look like one workload. Other limits leave few steps alike."""
    if not (a.details and b.details):
        return None
    runs = {"a": work_done(a, a.details), "b": work_done(b, b.details)}
    # Prefill tokens vary with prefix hits and preemptions, and decode tokens hardly do.
    key = "decode_tokens" if runs["a"]["decode_tokens"] else "prefill_tokens"
    first, second = runs["a"][key], runs["b"][key]
    return runs if first and abs(second - first) <= _SAME_WORKLOAD * first else None


def _pairs_under_two_plans(a: Steps, b: Steps) -> tuple[Array, Array] | None:
    """The pairs of steps that did the same work, if some of them ran in different buckets."""
    if not (a.details and b.details):
        return None
    in_a, in_b = _pairs(
        np.c_[a.kind, a.details.real, a.details.output_rows],
        np.c_[b.kind, b.details.real, b.details.output_rows],
    )
    return (in_a, in_b) if (a.shape[in_a] != b.shape[in_b]).any() else None


def _pairs_by_shape(a: Steps, b: Steps) -> tuple[Array, Array]:
    columns = 5 if a.details and b.details else 4  # a text log has no output rows
    return _pairs(np.c_[a.kind, a.shape[:, :columns]], np.c_[b.kind, b.shape[:, :columns]])


def _pairs(a: Array, b: Array) -> tuple[Array, Array]:
    """Indices into two tables of keys: the n-th row with a key in each, in A's order."""
    _, ids = group_rows(np.concatenate([a, b]))
    _, in_a, in_b = np.intersect1d(
        _numbered(ids[: len(a)]), _numbered(ids[len(a) :]), assume_unique=True, return_indices=True
    )
    order = np.argsort(in_a)
    return in_a[order], in_b[order]


def _numbered(ids: Array) -> Array:
    """Each id, made unique by how often it has come before."""
    order = np.argsort(ids, kind="stable")
    before = np.empty(len(ids), np.int64)
    before[order] = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
    before <<= 32
    before |= ids
    return before


def _times(a: Steps, b: Steps, in_a: Array, in_b: Array, threshold: float) -> Iterator[Data]:
    compiled = np.zeros(len(in_a), bool)
    if a.details or b.details:
        compiled = a.new_shape[in_a] | b.new_shape[in_b]
    for code, kind in enumerate(KINDS):
        chosen = (a.kind[in_a] == code) & ~compiled
        if not chosen.any():
            continue
        of_a, of_b = in_a[chosen], in_b[chosen]
        stages = {
            stage: (a.own_ms(stage)[of_a], b.own_ms(stage)[of_b])
            for stage in a.stage_ms
            if stage in b.stage_ms
        }
        stages[WHOLE_STEP] = a.step_ms[of_a], b.step_ms[of_b]
        for stage, (before, after) in stages.items():
            verdict = _judge(before, after, stages[WHOLE_STEP][0], threshold)
            yield {"kind": kind, "stage": stage, "pairs": len(before), **verdict}


def _judge(before: Array, after: Array, step_ms: Array, threshold: float) -> Data:
    """A stage's verdict. Medians see through a few stalls; means see a change to some steps."""
    by_median, by_mean = (
        _estimate(before + _TICK_MS, after + _TICK_MS, step_ms, threshold, statistic)
        for statistic in ("median", "mean")
    )
    changed = ("slower", "faster")
    if by_mean["verdict"] in changed and by_median["verdict"] not in changed:
        return by_mean
    return by_median


def _estimate(
    before: Array, after: Array, step_ms: Array, threshold: float, statistic: str
) -> Data:
    def log_ratio(first: Array, second: Array) -> float:
        if statistic == "median":
            return float(np.median(np.log(second / first)))
        return float(np.log(second.sum() / first.sum()))

    centre = getattr(np, statistic)
    a_ms, b_ms = float(centre(before)), float(centre(after))
    row = {"statistic": statistic, "a_ms": ratio(a_ms, 1), "b_ms": ratio(b_ms, 1)}
    if len(before) < STRETCHES:
        change = float(np.expm1(log_ratio(before, after)))
        return {**row, "change": change, "interval": None, "verdict": "too few"}
    stretches = (np.array_split(values, STRETCHES) for values in (before, after))
    ratios = np.array(list(map(log_ratio, *stretches)))
    middle, margin = ratios.mean(), _T_999 * _standard_error(ratios)
    change, low, high = np.expm1([middle, middle - margin, min(middle + margin, 50)]).tolist()

    def counts(size: float) -> bool:
        return size >= threshold and size * a_ms >= _LEAST_SHARE * float(centre(step_ms))

    if counts(abs(change)) and (low > 0 or high < 0):
        verdict = "slower" if low > 0 else "faster"
    else:
        verdict = "unclear" if counts(max(high, -low)) else "negligible"
    return {**row, "change": change, "interval": [low, high], "verdict": verdict}


def _standard_error(series: Array) -> float:
    """The mean's error, widened as for a first-order autoregression if the stretches drift."""
    deviations = series - series.mean()
    if not (squares := deviations @ deviations):
        return 0.0
    # So short a series understates its correlation by about (1 + 3 r) / n.
    correlation = deviations[1:] @ deviations[:-1] / squares
    correlation = np.clip(correlation + (1 + 3 * correlation) / len(series), 0, 0.8)
    variance = squares / (len(series) - 1) / len(series)
    return float(np.sqrt(variance * (1 + correlation) / (1 - correlation)))


def _counts(a: Steps, b: Steps, in_a: Array, in_b: Array) -> Iterator[Data]:
    if not (a.details and a.details.counts and b.details and b.details.counts):
        return
    for stage in STAGES:
        for counter in _COSTLY:
            before = int(a.details.counted(stage, counter)[in_a].sum())
            after = int(b.details.counted(stage, counter)[in_b].sum())
            if before != after:
                yield {"stage": stage, "counter": counter, "a": before, "b": after}
