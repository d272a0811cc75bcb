"""Findings from what a step sent to the device: its shapes, its padding and its waits."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Final

from hpu_runner.profiling import facts
from hpu_runner.profiling.reports.findings.finding import NOTABLE, Finding, counted
from hpu_runner.profiling.reports.holdout import LEAST_REQUESTS, hold_out
from hpu_runner.profiling.reports.steps import IDLE, Steps
from hpu_runner.profiling.reports.summary import Data, ratio


def _padding(steps: Steps, report: Data) -> Iterator[Finding]:
    """One finding for all four sizes, since they have one remedy."""
    if not (details := steps.details):
        return
    all_tokens, found = int(details.padded[:, [0, 2]].sum()), []
    for name, noun in (("encoder_tokens", "prefill tokens"), ("decoder_rows", "decode rows")):
        totals = report["padding"][name]
        if totals["share"] >= NOTABLE:
            weight = ratio(totals["padded"] - totals["real"], all_tokens)
            found.append(Finding(weight, f"{totals['share']:.0%} of {noun} are padding."))
    for name, part in (("encoder_blocks", "prefill"), ("decoder_blocks", "decode")):
        if (share := report["padding"][name]["share"]) >= 3 * NOTABLE:
            text = f"{share:.0%} of the KV blocks that {part} attention reads are padding."
            found.append(Finding(share / 10, text))
    if found:
        advice = (
            "Padding need not cost time: `hpu-runner profile plan` calculates whether buckets "
            "fitted to this traffic would be faster, and offers them only then."
            if hold_out(steps, details).is_enough
            else f"This run is too short to choose other buckets by: that takes {LEAST_REQUESTS} "
            f"requests to fit them to, and {LEAST_REQUESTS} later ones to judge them on."
        )
        found.sort(reverse=True)
        yield Finding(found[0].weight, " ".join([*(each.text for each in found), advice]))


def _missed_shapes(steps: Steps, report: Data) -> Iterator[Finding]:
    new = report["new_shapes"]
    if not steps.details or not new["count"]:
        return
    share = ratio(new["total_ms"], report["step"]["total_ms"])
    cost = f", and took {share:.0%} of the time (the slowest {new['slowest'][0]['ms']:,.1f} ms)"
    yield Finding(
        1 + share,
        f"{counted(new['count'], 'step')} met a shape that warmup had not compiled"
        f"{'' if steps.simulated else cost}. Every request in flight waits for a compilation: "
        "leave warmup on, and set strict_shapes to make a miss an error.",
    )


def _idle(steps: Steps, report: Data) -> Iterator[Finding]:
    if (share := float((steps.kind == IDLE).mean())) >= NOTABLE:
        yield Finding(
            share,
            f"{share:.0%} of the steps were padding alone, run for other ranks' sake: spread "
            "requests more evenly over the data-parallel ranks.",
        )


def _device(steps: Steps, report: Data) -> Iterator[Finding]:
    # A step that ends mid-prompt has nothing to read, and leaves its wait to the next upload.
    unread = int((steps.details.output_rows == 0).sum()) if steps.details else 0
    for counter, what, expected in (
        (
            "host_syncs",
            "waited for the device",
            {facts.POST_PROCESS: len(steps), facts.PREPARE: unread},
        ),
        ("cpu_fallbacks", "ran an op that the device lacks", {}),
    ):
        if counter == "host_syncs" and report["ops"]:
            continue  # the breakdown itself waits after every op
        for stage, total in report["device"].get(counter, {}).items():
            if total > expected.get(stage, 0):
                yield Finding(
                    ratio(total, len(steps)),
                    f"The host {what} {counted(total, 'time')} in {stage}, over "
                    f"{counted(len(steps), 'step')}. A step needs only one wait, in "
                    f"{facts.POST_PROCESS}; any other leaves the device idle.",
                )


RULES: Final = (_padding, _missed_shapes, _idle, _device)
