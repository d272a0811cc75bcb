"""What a profile says, in words: first how far to trust it, then what to change, largest first."""

from __future__ import annotations

from collections.abc import Iterator

from hpu_runner.profiling import facts
from hpu_runner.profiling.reports.findings import counts, limits, times
from hpu_runner.profiling.reports.findings.finding import counted
from hpu_runner.profiling.reports.steps import Steps
from hpu_runner.profiling.reports.summary import Data, summarize


def full_report(steps: Steps) -> Data:
    report = summarize(steps)
    return report | {"findings": _findings(steps, report)}


def _findings(steps: Steps, report: Data) -> list[str]:
    rules = (*limits.RULES, *counts.RULES, *(() if steps.simulated else times.RULES))
    found = sorted((finding for rule in rules for finding in rule(steps, report)), reverse=True)
    advice = [finding.text for finding in found] or [_all_clear(steps, report)]
    return [*_caveats(steps, report), *advice]


def _all_clear(steps: Steps, report: Data) -> str:
    if steps.simulated:
        return "Nothing stands out in the shapes, the padding or the counters."
    stage, figures = max(report["stages"].items(), key=lambda item: item[1]["share"])
    text = f"Nothing stands out. {stage} takes {figures['share']:.0%} of the time."
    if stage == facts.MODEL and steps.details and not report["ops"]:
        text += " HPU_PROFILE_OPS=1 breaks it down by op and layer."
    return text


def _caveats(steps: Steps, report: Data) -> Iterator[str]:
    if report["sync_mode"] is False and not (steps.on_host or steps.simulated):
        unless = "" if steps.backend else " (On cpu and reference, they hold.)"
        yield (
            "Sync mode was off, so on a Gaudi the stage times mislead: the device's work lands on "
            f"the stage that next waits for it. Record with HPU_PERF_BREAKDOWN_SYNC_MODE=1.{unless}"
        )
    if report["sync_mode"] is None:
        yield (
            "A text log says nothing of padding, nor whether sync mode was on. If it was off, "
            "the stage times mislead. FastDeploy's own runner has it on by default, but waits "
            "only after Model and Sampler, so Sampler includes the device's time for the logits."
        )
    if report["lost_steps"]:
        yield f"The records lack {counted(report['lost_steps'], 'step')} from within the run."
    if len(report["processes"]) > 1:
        yield (
            f"The steps come from {len(report['processes'])} processes (ranks, or runs that "
            "wrote to one file), and all are counted."
        )
    ranks = {process["rank"] for process in report["processes"]}
    if steps.details and len(ranks) < (world_size := steps.details.world_size):
        yield (
            f"This covers {len(ranks)} of {world_size} ranks. Each has its own file, with .rank1 "
            "and so on in the name: give them all to pool them, or two to `compare`."
        )
