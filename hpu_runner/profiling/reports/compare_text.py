"""A comparison as a table, and its verdicts in words."""

from __future__ import annotations

from collections.abc import Iterator

from hpu_runner.profiling.reports.compare import PADDING, WHOLE_STEP, padding_changes
from hpu_runner.profiling.reports.findings.finding import counted
from hpu_runner.profiling.reports.summary import Data
from hpu_runner.profiling.reports.tables import SIZE_NAMES, Table, figure, padding_table

_WELL_PAIRED = 0.9  # of each profile's time


def comparison_text(comparison: Data) -> str:
    tables = [_table(comparison)] if comparison["times"] else []
    if padding := comparison["padding"]:
        tables.append(padding_table({"A": padding["a"], "B": padding["b"]}))
    verdicts = [*_plans(comparison), *_verdicts(comparison), *_whole_runs(comparison)]
    return "\n\n".join([*map(str, tables), "\n".join(verdicts)])


def _table(comparison: Data) -> Table:
    return Table(
        ("kind", "stage", "pairs", "A ms", "B ms", "change", "99.9% interval", "verdict"),
        [
            (
                row["kind"],
                row["stage"] + (" (mean)" if row["statistic"] == "mean" else ""),
                f"{row['pairs']:,}",
                figure(row["a_ms"]),
                figure(row["b_ms"]),
                f"{row['change']:+.1%}",
                "{:+.0%} to {:+.0%}".format(*row["interval"]) if row["interval"] else "-",
                row["verdict"],
            )
            for row in comparison["times"]
            if row["interval"] or row["stage"] == WHOLE_STEP
        ],
        labels=2,
    )


def _plans(comparison: Data) -> Iterator[str]:
    if not (padding := comparison["padding"]):
        return
    yield "The runs have different buckets, so like steps are those that did the same work."
    changes = padding_changes(padding, comparison["threshold"])
    for size, way in changes.items():
        a, b = (padding[run][size]["padded"] for run in "ab")
        yield f"B ran {way} {SIZE_NAMES[size]}: {b:,} against {a:,}."
    if comparison["times"]:
        return
    if PADDING in comparison["regressions"]:
        yield "B's buckets are worse for this traffic."
    elif len(set(changes.values())) > 1:
        yield "B trades one kind of padding for another, which only times on a card can weigh."
    else:
        yield f"B's buckets are {'better' if changes else 'no different'} for this traffic."


def _whole_runs(comparison: Data) -> Iterator[str]:
    well_paired = min(comparison["paired_time_share"].values()) >= _WELL_PAIRED
    if not (runs := comparison["whole_runs"]) or (well_paired and not comparison["padding"]):
        return
    steps, (a_ms, b_ms) = comparison["steps"], (runs[run]["busy_ms"] for run in "ab")
    text = f"As one workload, it took {counted(steps['a'], 'step')} in A and {steps['b']:,} in B"
    if a_ms and b_ms:
        text += (
            f", and {figure(a_ms / 1000)} s against {figure(b_ms / 1000)} s "
            f"({b_ms / a_ms - 1:+.0%}, from one run each)"
        )
    yield f"{text}."


def _verdicts(comparison: Data) -> Iterator[str]:
    paired = counted(comparison["steps"]["paired"], "like step")
    for row in comparison["counts"]:
        way = "rose" if row["b"] > row["a"] else "fell"
        yield f"{row['stage']}: {row['counter']} {way} from {row['a']} to {row['b']} in {paired}."
    for row in comparison["times"]:
        if row["verdict"] in ("slower", "faster"):
            yield (
                f"{row['stage']}: {row['verdict']} in {row['kind']} steps, from "
                f"{figure(row['a_ms'])} to {figure(row['b_ms'])} ms."
            )
    if not comparison["times"] and not comparison["steps"]["paired"]:
        yield "No step of A has its like in B, so no stage was compared."
        return
    if not comparison["times"] and comparison["padding"]:
        yield f"Only padding and counts were compared, in {paired}."
    elif all(row["verdict"] == "too few" for row in comparison["times"]):
        yield f"{paired} are too few to judge times by: record longer runs."
    elif not comparison["regressions"]:
        yield f"No stage of B is worse than A's, beyond noise, in {paired}."
    if any(row["verdict"] == "unclear" for row in comparison["times"]):
        yield "Where it is unclear, noise could hide a change: record longer or steadier runs."
    if min((shares := comparison["paired_time_share"]).values()) < _WELL_PAIRED:
        yield (
            f"Like steps are only {shares['a']:.0%} of A's time and {shares['b']:.0%} of B's. "
            "The rest was not compared."
        )
    if comparison["regressions"] and comparison["times"] and comparison["times_may_shift"]:
        yield "Sync mode was off, so a Gaudi's time may have landed on a later stage."
