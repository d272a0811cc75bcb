"""The figures of a report, as the plain data that `--json` prints."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Final, TypeAlias

import numpy as np

from hpu_runner.profiling.reports.steps import (
    KINDS,
    PREFILL,
    Array,
    Details,
    Steps,
    group_rows,
)

Data: TypeAlias = dict[str, Any]

VERSION: Final = 1  # of what the `profile` commands print with `--json`
LISTED: Final = 20  # most rows in a list that grows with the log
SIZES: Final = ("encoder_tokens", "encoder_blocks", "decoder_rows", "decoder_blocks")
_PAUSE_MS: Final = 1000  # a longer gap between steps is a pause, and no cost of the engine's


def summarize(steps: Steps) -> Data:
    """A report less its findings. What a log cannot tell is None, or empty."""
    details, kinds, parents = steps.details, steps.kinds(), steps.parents
    own = {stage: _sums(steps.own_ms(stage), kinds) for stage in steps.stage_ms}
    total = _sums(steps.step_ms, kinds)
    return {
        "version": VERSION,
        "files": [str(file) for file in steps.files],
        "models": details.models if details else [],
        "backends": details.backends if details else [],
        "limits": details.limits if details else [],
        "work": work_done(steps, details) if details else None,
        "steps": len(steps),
        "skipped_lines": steps.skipped_lines,
        "lost_steps": _lost_steps(steps, details) if details else None,
        "warmup": {"steps": steps.warmup_steps, "total_ms": _round(steps.warmup_ms)},
        "sync_mode": steps.sync_mode,
        "step": _spread(steps.step_ms),
        "stages": {
            stage: {
                **_spread(ms),
                "share": ratio(sum(own[stage].values()), sum(total.values())),
                "within": parents.get(stage),
            }
            for stage, ms in steps.stage_ms.items()
        },
        "kinds": {
            kind: {
                **_spread(steps.step_ms[mask]),
                "stage_shares": {stage: ratio(own[stage][kind], total[kind]) for stage in own},
            }
            for kind, mask in kinds.items()
        },
        "processes": _processes(steps),
        "new_shapes": _new_shapes(steps),
        "stage_coverage": _coverage(steps, details) if details else None,
        "between_steps_ms": _between_steps(steps, details) if details else None,
        "kv_peak_share": _round(details.kv_share.max()) if details else None,
        "padding": _padding(steps, details) if details else None,
        "device": _device(details) if details else {},
        "ops": _ops(details) if details else [],
    }


def ratio(part: float, whole: float) -> float:
    return _round(part / whole) if whole else 0.0


def _round(value: Any) -> float:
    return round(float(value), 6)


def work_done(steps: Steps, details: Details) -> Data:
    """The tokens that ran, and how fast. `busy_ms` is the steps and the engine's time between."""
    drafted, accepted = int(details.drafted.sum()), int(details.accepted.sum())
    decode = int(details.decoding.sum()) + accepted
    prefill = int(details.real[:, [0, 2]].sum() - details.decoding.sum()) - drafted
    busy_ms = float(steps.step_ms.sum()) + _between_steps(steps, details)
    rows, joined = details.decoding[details.decoding > 0], details.joined
    timed = not steps.simulated
    return {
        "prefill_tokens": prefill,
        "decode_tokens": decode,
        "busy_ms": _round(busy_ms) if timed else None,
        "prefill_tokens_per_s": ratio(prefill * 1000, busy_ms) if timed else None,
        "decode_tokens_per_s": ratio(decode * 1000, busy_ms) if timed else None,
        "mean_decode_batch": _round(rows.mean()) if len(rows) else None,
        "max_decode_batch": int(rows.max()) if len(rows) else None,
        "prefix_hit_rate": ratio(joined.cached_tokens, joined.prompt_tokens) if joined else None,
        "recomputed_tokens": joined.recomputed_tokens if joined else None,
        "draft_tokens": drafted,
        "accepted_tokens": accepted,
    }


def _sums(values: Array, kinds: dict[str, Array]) -> dict[str, float]:
    return {kind: float(values.sum(where=mask)) for kind, mask in kinds.items()}


def _spread(ms: Array) -> Data:
    ms = ms[~np.isnan(ms)]
    p50, p90, p99, most = map(_round, np.percentile(ms, [50, 90, 99, 100]))
    return {
        "count": len(ms),
        "total_ms": _round(ms.sum()),
        "p50_ms": p50,
        "p90_ms": p90,
        "p99_ms": p99,
        "max_ms": most,
    }


def _processes(steps: Steps) -> list[Data]:
    pids, firsts, ids = np.unique(steps.pid, return_index=True, return_inverse=True)
    counts, totals = np.bincount(ids), np.bincount(ids, steps.step_ms)
    return [
        {
            "pid": int(pid) or None,
            "rank": int(steps.details.rank[first]) if steps.details else None,
            "steps": int(count),
            "total_ms": _round(total),
        }
        for pid, first, count, total in zip(pids, firsts, counts, totals, strict=True)
    ]


def _new_shapes(steps: Steps) -> Data:
    """First-time shapes. `extra_ms` is the time beyond the usual, for those that came again."""
    new = np.flatnonzero(steps.new_shape)
    ms, usual = steps.step_ms[new], steps.usual_ms[new]
    return {
        "count": len(new),
        "total_ms": _round(ms.sum()),
        "extra_ms": _round(np.nansum(np.maximum(ms - usual, 0))),
        "slowest": [
            {
                "step": int(steps.details.number[new[i]] if steps.details else new[i]),
                "kind": KINDS[steps.kind[new[i]]],
                "shape": steps.shape[new[i], :4].tolist(),
                "ms": _round(ms[i]),
                "usual_ms": None if np.isnan(usual[i]) else _round(usual[i]),
            }
            for i in np.argsort(-ms)[:LISTED]
        ],
    }


def _neighbours(steps: Steps) -> tuple[Array, Array]:
    """Indices of each step that has a next one in its process, and of that next one."""
    order = np.argsort(steps.pid, kind="stable")
    same = steps.pid[order[:-1]] == steps.pid[order[1:]]
    return order[:-1][same], order[1:][same]


def _lost_steps(steps: Steps, details: Details) -> int:
    before, after = _neighbours(steps)
    return int(np.maximum(details.number[after] - details.number[before] - 1, 0).sum())


def _coverage(steps: Steps, details: Details) -> float:
    return ratio(steps.step_ms.sum(), details.wall_ms.sum(dtype=np.float64))


def _between_steps(steps: Steps, details: Details) -> float:
    """The engine's time: what no stage covers, up to a step in which some request is decoding."""
    before, after = _neighbours(steps)
    gaps = (details.began[after] - details.began[before]) * 1000 - steps.step_ms[before]
    counts = (details.number[after] == details.number[before] + 1) & (gaps < _PAUSE_MS)
    counts &= (steps.kind[after] != PREFILL) & (details.real[after, 2] > 0)
    return _round(max(gaps.sum(where=counts), 0))


def padding_shares(real: Array, run: Array) -> Data:
    """The padding in each of `facts.Sizes`, from [4] totals of what was needed and what ran."""
    return {
        name: {"real": int(used), "padded": int(ran), "share": ratio(ran - used, ran)}
        for name, used, ran in zip(SIZES, real, run, strict=True)
    }


def recorded_padding(steps: Steps, details: Details) -> Data:
    """The padding as run. A block list counts whole, though it may span several of its bucket."""
    run = np.maximum(steps.shape[:, :4], details.real)
    return padding_shares(details.real.sum(axis=0), run.sum(axis=0))


def _padding(steps: Steps, details: Details) -> Data:
    real, padded = details.real, details.padded
    buckets, ids = group_rows(padded[:, [0, 2]])
    tokens = buckets.sum(axis=1) * np.bincount(ids)
    wasted = tokens - np.bincount(ids, real[:, 0] + real[:, 2]).astype(np.int64)
    return {
        **recorded_padding(steps, details),
        "buckets": [
            {
                "encoder_tokens": int(buckets[i, 0]),
                "decoder_rows": int(buckets[i, 1]),
                "steps": int((ids == i).sum()),
                "tokens": int(tokens[i]),
                "padding_tokens": int(wasted[i]),
            }
            for i in np.argsort(-wasted, kind="stable")[:LISTED]
            if wasted[i] > 0
        ],
    }


def _device(details: Details) -> dict[str, dict[str, int]]:
    """The device's counts, by counter and then by stage."""
    totals: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for counts, times in zip(details.counts, np.bincount(details.count_ids), strict=False):
        for (stage, counter), increase in counts.items():
            totals[counter][stage] += increase * int(times)
    return {counter: dict(stages) for counter, stages in sorted(totals.items())}


def _ops(details: Details) -> list[Data]:
    """Each op of each kind of step, the costliest first, with its layers."""
    layers: dict[tuple[str, str], dict[int | None, list[float]]] = defaultdict(dict)
    for (kind, op, layer), totals in details.ops.items():
        layers[kind, op][layer] = totals
    ops = [
        {
            "kind": kind,
            "op": op,
            **_rates(*np.sum(list(by_layer.values()), axis=0)),
            "layers": [
                {"layer": layer, **_rates(*by_layer[layer])}
                for layer in sorted(key for key in by_layer if key is not None)
            ],
        }
        for (kind, op), by_layer in layers.items()
    ]
    return sorted(ops, key=lambda op: (KINDS.index(op["kind"]), -op["total_ms"]))


def _rates(calls: float, ms: float, moved: float, flops: float) -> Data:
    return {
        "calls": int(calls),
        "total_ms": _round(ms),
        "gb_per_s": ratio(moved / 1e6, ms) or None,
        "gflop_per_s": ratio(flops / 1e6, ms) or None,
    }
