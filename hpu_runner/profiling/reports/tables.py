"""A report's figures as tables of words, which the terminal and the page both show."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hpu_runner.profiling.reports.findings.finding import counted
from hpu_runner.profiling.reports.summary import SIZES, Data, ratio

_SPREAD = ("count", "total ms", "p50 ms", "p90", "p99", "max")
_LEAST_SHARE = 0.002  # of an op that is listed
_WIDTH = 96
_ROWS = 8  # of a list that grows with the log; `--json` has more
SIZE_NAMES = dict(
    zip(
        SIZES,
        ("prefill tokens", "prefill KV blocks", "decode rows", "decode KV blocks"),
        strict=True,
    )
)


class Table(NamedTuple):
    """Rows of text under a header. As a string, its columns are aligned."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int = 1  # leading columns of words; the rest are numbers

    def __str__(self) -> str:
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join(
            "  ".join(
                cell.ljust(width) if index < self.labels else cell.rjust(width)
                for index, (cell, width) in enumerate(zip(line, widths, strict=True))
            ).rstrip()
            for line in lines
        )


def figure(value: float | None) -> str:
    """A number with at least three digits, down to a thousandth."""
    if value is None:
        return "-"
    return f"{value:,.{sum(value < bound for bound in (100, 10, 1))}f}"


def overview(report: Data) -> list[str]:
    """A few lines on what ran, within which limits, and how much got done."""
    lines = []
    if report["backends"]:
        models = ", ".join(report["models"]) or "A model"
        lines.append(f"{models} on {', '.join(report['backends'])}")
    if "sim" in report["backends"]:
        lines[0] += ": shapes and counters are a Gaudi's, but times are the simulator's own"
    lines += [", ".join(f"{k} {v:,}" for k, v in each.items()) for each in report["limits"]]
    lines.append(_steps_line(report))
    return lines + (_work_lines(report["work"]) if report["work"] else [])


def _steps_line(report: Data) -> str:
    sync = {True: "on", False: "off", None: "unknown"}[report["sync_mode"]]
    parts = [f"{counted(report['steps'], 'step')} in {figure(report['step']['total_ms'] / 1000)} s"]
    if report["backends"] not in (["cpu"], ["reference"]):
        parts.append(f"sync mode {sync}")
    if (warmup := report["warmup"])["steps"]:
        seconds = figure(warmup["total_ms"] / 1000)
        parts.append(f"{counted(warmup['steps'], 'warmup step')} ({seconds} s) left out")
    return ", ".join([*parts, f"{counted(report['skipped_lines'], 'line')} skipped"])


def _work_lines(work: Data) -> list[str]:
    def tokens(part: str) -> str:
        rate = work[f"{part}_tokens_per_s"]
        count = counted(work[f"{part}_tokens"], f"{part} token")
        return f"{count} ({figure(rate)} tokens/s)" if rate else count

    prefill, decode = tokens("prefill"), tokens("decode")
    if work["prefix_hit_rate"] is not None:
        prefill += f", prefix hit rate {work['prefix_hit_rate']:.0%}"
    if mean := work["mean_decode_batch"]:
        decode += f", batch size {mean:.1f} on average and {work['max_decode_batch']:,} at most"
    lines = [prefill, decode]
    if drafted := work["draft_tokens"]:
        accepted = work["accepted_tokens"]
        lines.append(
            f"{counted(drafted, 'draft token')}, {accepted:,} accepted ({accepted / drafted:.0%})"
        )
    return lines


def report_text(report: Data) -> str:
    findings = (
        textwrap.fill(text, _WIDTH, initial_indent="- ", subsequent_indent="  ")
        for text in report["findings"]
    )
    tables = list(map(str, report_tables(report).values()))
    if note := nesting_note(report):
        tables.insert(1, textwrap.fill(note, _WIDTH))
    # A name may hold a line end, which must not pass for a line of the report.
    about = (line.replace("\n", "\\n") for line in [", ".join(report["files"]), *overview(report)])
    return "\n\n".join(["\n".join(["Findings", *findings]), "\n".join(about), *tables])


def report_tables(report: Data) -> dict[str, Table]:
    """The tables that have rows, by name."""
    kinds, total = report["kinds"], report["step"]["total_ms"]
    tables = {
        "stages": Table(
            ("stage", *_SPREAD, "share"),
            [
                (stage, *_spread(figures), f"{figures['share']:.1%}")
                for stage, figures in report["stages"].items()
            ],
        ),
        "kinds": Table(
            ("kind of step", *_SPREAD, "share"),
            [
                (kind, *_spread(figures), f"{ratio(figures['total_ms'], total):.1%}")
                for kind, figures in kinds.items()
            ],
        ),
        "padding": Table(
            ("bucket", "steps", "tokens", "padding", "share"), list(_buckets(report))[:_ROWS]
        ),
        "new_shapes": Table(
            ("first-time shape", "step", "ms", "usual ms"),
            [
                (_shape(row["shape"]), str(row["step"]), figure(row["ms"]), figure(row["usual_ms"]))
                for row in report["new_shapes"]["slowest"][:_ROWS]
            ],
        ),
        "device": Table(
            ("device counter", "stage", "total", "per step"),
            [
                (counter, stage, f"{count:,}", figure(count / report["steps"]))
                for counter, stages in report["device"].items()
                for stage, count in stages.items()
            ],
            labels=2,
        ),
        "ops": Table(
            ("kind", "op", "calls", "total ms", "share", "GB/s", "GFLOP/s", "slowest layer"),
            [
                _op(op, kind_ms)
                for op in report["ops"]
                if op["total_ms"] >= _LEAST_SHARE * (kind_ms := kinds[op["kind"]]["total_ms"])
            ],
            labels=2,
        ),
    }
    return {name: table for name, table in tables.items() if table.rows}


def nesting_note(report: Data) -> str | None:
    inner = [stage for stage, figures in report["stages"].items() if figures["within"]]
    if not inner:
        return None
    return (
        "FastDeploy's timers nest: PostProcessing spans all that follows Model, and PostProcessHpu "
        "the two post_process_hpu stages. Times are as logged; shares count each moment once."
    )


def bucket_name(bucket: Data) -> str:
    return _shape([bucket["encoder_tokens"], 0, bucket["decoder_rows"], 0])


def _shape(sizes: Sequence[int]) -> str:
    return " + ".join(
        f"{name} {count}" + (f" on {counted(blocks, 'block')}" if blocks else "")
        for name, (count, blocks) in (("prefill", sizes[:2]), ("decode", sizes[2:]))
        if count
    )


def _spread(figures: Data) -> list[str]:
    keys = ("total_ms", "p50_ms", "p90_ms", "p99_ms", "max_ms")
    return [f"{figures['count']:,}", *(figure(figures[key]) for key in keys)]


def _buckets(report: Data) -> Iterator[Sequence[str]]:
    for bucket in report["padding"]["buckets"] if report["padding"] else ():
        counts = (f"{bucket[key]:,}" for key in ("steps", "tokens", "padding_tokens"))
        share = ratio(bucket["padding_tokens"], bucket["tokens"])
        yield bucket_name(bucket), *counts, f"{share:.1%}"


def _op(op: Data, kind_ms: float) -> Sequence[str]:
    slowest = max(op["layers"], key=lambda layer: layer["total_ms"], default=None)
    return (
        op["kind"],
        op["op"],
        f"{op['calls']:,}",
        figure(op["total_ms"]),
        f"{ratio(op['total_ms'], kind_ms):.1%}",
        figure(op["gb_per_s"]),
        figure(op["gflop_per_s"]),
        f"{slowest['layer']} ({figure(slowest['total_ms'])} ms)" if slowest else "-",
    )


def padding_table(columns: dict[str, Data]) -> Table:
    """Padding side by side. Each column is a `summary.padding_shares`."""
    rows = [
        (name, *(f"{column[size]['share']:.1%}" for column in columns.values()))
        for size, name in SIZE_NAMES.items()
    ]
    return Table(("padding in", *columns), rows)
