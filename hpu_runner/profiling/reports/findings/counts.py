"""Findings from what a step sent to the device: its shapes, its padding and its waits."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Final

import numpy as np

from hpu_runner.profiling import facts
from hpu_runner.profiling.reports.findings.finding import NOTABLE, Finding, counted
from hpu_runner.profiling.reports.steps import IDLE, Array, Steps
from hpu_runner.profiling.reports.summary import Data, ratio

_TOKEN_GRAIN: Final = 16  # suggested token buckets are multiples of this
# Buckets that are fitted to fewer steps fit those steps alone, and pad the next ones more.
_STEPS_TO_FIT: Final = 10_000


def _padding(steps: Steps, report: Data) -> Iterator[Finding]:
    """One finding for all four sizes, since they have one remedy."""
    if not (details := steps.details):
        return
    all_tokens, can_fit = int(details.padded[:, [0, 2]].sum()), len(steps) >= _STEPS_TO_FIT
    found = []
    for axis, name, noun, grain in (
        (0, "encoder_tokens", "prefill tokens", _TOKEN_GRAIN),
        (2, "decoder_rows", "decode rows", 1),
    ):
        totals = report["padding"][name]
        if totals["share"] < NOTABLE:
            continue
        wasted = totals["padded"] - totals["real"]
        text = f"{totals['share']:.0%} of {noun} are padding"
        size, saved = _best_new_bucket(details.real[:, axis], details.padded[:, axis], grain)
        if saved and can_fit:
            left = ratio(wasted - saved, totals["padded"] - saved)
            text += f": add a bucket at {size}, which leaves {left:.0%}"
        found.append(Finding(ratio(wasted, all_tokens), f"{text}."))
    for name, part in (("encoder_blocks", "prefill"), ("decoder_blocks", "decode")):
        if (share := report["padding"][name]["share"]) >= 3 * NOTABLE:
            text = f"{share:.0%} of the KV blocks that {part} attention reads are padding."
            found.append(Finding(share / 10, text))
    if found:
        advice = (
            "`hpu-runner profile plan` fits the buckets to this traffic. Judge its plan on other "
            "traffic, with `hpu-runner profile compare`."
            if can_fit
            else f"This run is too short to choose other buckets by: that takes "
            f"{_STEPS_TO_FIT:,} steps of real traffic."
        )
        found.sort(reverse=True)
        yield Finding(found[0].weight, " ".join([*(each.text for each in found), advice]))


def _best_new_bucket(real: Array, padded: Array, grain: int) -> tuple[int, int]:
    """The one more size that saves the most padding, and how much."""
    fits = -(-real // grain) * grain
    helped = (real > 0) & (fits < padded)
    if not helped.any():
        return 0, 0
    sizes, ids = np.unique(fits[helped], return_inverse=True)
    now, saved = padded[helped], np.zeros(len(sizes), np.int64)
    for bucket in np.unique(now):
        fitting = np.bincount(ids[now == bucket], minlength=len(sizes)).cumsum()
        saved += fitting * np.maximum(int(bucket) - sizes, 0)
    return int(sizes[saved.argmax()]), int(saved.max())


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
    for counter, what, expected in (
        ("host_syncs", "waited for the device", facts.POST_PROCESS),
        ("cpu_fallbacks", "ran an op that the device lacks", None),
    ):
        if counter == "host_syncs" and report["ops"]:
            continue  # the breakdown itself waits after every op
        for stage, total in report["device"].get(counter, {}).items():
            if total > (len(steps) if stage == expected else 0):
                yield Finding(
                    ratio(total, len(steps)),
                    f"The host {what} {counted(total, 'time')} in {stage}, over "
                    f"{counted(len(steps), 'step')}. A step needs only one wait, in "
                    f"{facts.POST_PROCESS}; any other leaves the device idle.",
                )


RULES: Final = (_padding, _missed_shapes, _idle, _device)
