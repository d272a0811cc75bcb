"""`hpu-runner profile`: read what profiling recorded. Only `plan` needs Paddle."""

from __future__ import annotations

import sys
import textwrap
from pathlib import Path

import click

from hpu_runner.cli.options import json_option
from hpu_runner.cli.output import EXIT_FAILED, printable, warn, write, write_json
from hpu_runner.cli.output_files import check_outputs, writing

_INPUT = click.Path(exists=True, dir_okay=False, path_type=Path)
_OUTPUT = click.Path(dir_okay=False, path_type=Path)
_logs_argument = click.argument("logs", metavar="LOG...", nargs=-1, required=True, type=_INPUT)


@click.group()
def profile() -> None:
    """Find where the time went, and what to change.

    Record with HPU_PROFILE_LOG=FILE, under any command or engine. On a Gaudi add
    HPU_PERF_BREAKDOWN_SYNC_MODE=1, so that time lands on the stage that spent it.
    """


@profile.command()
@_logs_argument
@click.option("--html", type=_OUTPUT, help="Also write the report as one page, with charts.")
@json_option
def report(logs: tuple[Path, ...], html: Path | None, as_json: bool) -> None:
    """Summarize a profile, and say what stands out.

    LOG is the file that HPU_PROFILE_LOG named, its .jsonl records, or FastDeploy's own
    hpu_model_runner_profile.log.
    """
    from hpu_runner.profiling.reports.findings import full_report
    from hpu_runner.profiling.reports.page import render_page, require_matplotlib
    from hpu_runner.profiling.reports.read import read_steps
    from hpu_runner.profiling.reports.tables import report_text

    if html:
        require_matplotlib()
    steps = read_steps(logs)
    figures = full_report(steps)
    if html:
        check_outputs(html, also_read=steps.files)
        page = render_page(steps, figures)
        with writing(html):
            html.write_text(page, encoding="utf-8", errors="backslashreplace")
    if as_json:
        write_json(figures)
    else:
        write(f"{printable(report_text(figures))}\n")


@profile.command()
@click.argument("a", type=_INPUT)
@click.argument("b", type=_INPUT)
@click.option(
    "--threshold",
    type=click.IntRange(min=0),
    default=10,
    show_default=True,
    metavar="PERCENT",
    help="The least change in a stage's time that counts.",
)
@json_option
def compare(a: Path, b: Path, threshold: int, as_json: bool) -> None:
    """Tell whether B is worse than A, stage by stage.

    Steps of the same shape are compared, or under two bucket plans, steps that did the same work.
    The exit status is 1 if a stage got slower beyond noise, or waits for the device, copies or
    compiles more often, or if on sim B's buckets only add padding.
    """
    from hpu_runner.profiling.reports.compare import compare_steps
    from hpu_runner.profiling.reports.compare_text import comparison_text
    from hpu_runner.profiling.reports.read import read_steps

    before, after = read_steps([a]), read_steps([b])
    _mention_skipped(before.skipped_lines + after.skipped_lines)
    comparison = compare_steps(before, after, threshold / 100)
    if as_json:
        write_json(comparison)
    else:
        write(f"{comparison_text(comparison)}\n")
    if comparison["regressions"]:
        sys.exit(EXIT_FAILED)


@profile.command()
@_logs_argument
@click.option(
    "--budget", type=int, help="Most buckets to warm up. Default: as many as the default plan."
)
@click.option("--save", type=_OUTPUT, help="Write the plan to this file, for --bucket-plan.")
@json_option
def plan(logs: tuple[Path, ...], budget: int | None, save: Path | None, as_json: bool) -> None:
    """Fit the buckets to recorded traffic, if that saves time.

    A plan is fitted to the earlier requests, and its time on the later ones is calculated. Unless
    it wins there, the default plan is given. Either covers all that the recorded limits allow.
    """
    from hpu_runner.cli.profile_plan import offer_plan
    from hpu_runner.profiling.reports.read import read_steps
    from hpu_runner.profiling.reports.summary import VERSION
    from hpu_runner.profiling.reports.tables import padding_table

    steps = read_steps(logs)
    _mention_skipped(steps.skipped_lines)
    if save:
        check_outputs(save, also_read=steps.files)
    offer = offer_plan(steps, budget)
    if save:
        with writing(save):
            offer.plan.save(save)
    if as_json:
        plans = {"default": offer.default, "fitted": offer.plan}
        write_json(
            {
                "version": VERSION,
                "steps": len(steps),
                "is_fitted": offer.is_fitted,
                "verdict": offer.verdict,
                "calculated": offer.calculated,
                "buckets": {name: len(each.warmup_shapes()) for name, each in plans.items()},
                "padding": offer.padding,
                "plan": offer.plan.to_json(),
            }
        )
        return
    parts = [textwrap.fill(offer.verdict, 100, break_long_words=False, break_on_hyphens=False)]
    if offer.plan is not offer.default:
        parts += [str(offer.plan), str(padding_table(offer.padding))]
        then = f"Run with --bucket-plan {save}"
        parts.append(then if save else "--save FILE writes it, for --bucket-plan")
    elif save:
        parts.append(f"{save} holds the default plan, which needs no --bucket-plan.")
    write(printable("\n\n".join(parts)) + "\n")


def _mention_skipped(lines: int) -> None:
    if lines:
        warn(f"Skipped {lines:,} foreign or cut-off line{'s' * (lines > 1)}.")
