"""A comparison as a table, and its verdicts in words."""

from __future__ import annotations

from collections.abc import Iterator

from hpu_runner.profiling.reports.compare import WHOLE_STEP
from hpu_runner.profiling.reports.findings import counted
from hpu_runner.profiling.reports.summary import Data
from hpu_runner.profiling.reports.tables import Table, figure

_WELL_PAIRED = 0.9  # of each profile's time


def comparison_text(comparison: Data) -> str:
    return "\n".join([str(_table(comparison)), "", *_verdicts(comparison)])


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
    if all(row["verdict"] == "too few" for row in comparison["times"]):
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
    if comparison["regressions"] and False in comparison["sync_mode"].values():
        yield "Sync mode was off, so a Gaudi's time may have landed on a later stage."
