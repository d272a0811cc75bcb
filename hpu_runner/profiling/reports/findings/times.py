"""Findings from how long things took. None holds on the simulator, whose times are its own."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Final

import numpy as np

from hpu_runner.profiling import facts
from hpu_runner.profiling.reports.findings.finding import NOTABLE, Finding, counted
from hpu_runner.profiling.reports.findings.limits import MOSTLY, budget_is_spent
from hpu_runner.profiling.reports.steps import Steps
from hpu_runner.profiling.reports.summary import Data, ratio

_LEAST_CALLS: Final = 20  # of a layer, before it is called slow
_STALL: Final = 3  # times the usual
_FELT_MS: Final = 20  # a shorter hitch in a stream of tokens goes unnoticed


def _slow_first_times(steps: Steps, report: Data) -> Iterator[Finding]:
    """Likely compilations, in a text log, which does not mark them."""
    total, slow = report["step"]["total_ms"], steps.step_ms > _STALL * steps.usual_ms
    if not steps.details and (slow := slow & steps.new_shape).any():
        extra = float((steps.step_ms - steps.usual_ms)[slow].sum())
        yield Finding(
            ratio(extra, total),
            f"{counted(int(slow.sum()), 'shape')} took over {_STALL} times as long the first time "
            f"as later, {extra:,.0f} ms in all ({ratio(extra, total):.0%} of the time). On a Gaudi "
            "that is a compilation: widen the warmup (HPU_WARMUP_BUCKET, HPU_WARMUP_MODEL_LEN).",
        )


def _stalls(steps: Steps, report: Data) -> Iterator[Finding]:
    slow = ~steps.new_shape & (steps.step_ms > _STALL * steps.usual_ms)
    share = ratio((steps.step_ms - steps.usual_ms)[slow].sum(), report["step"]["total_ms"])
    if share >= NOTABLE / 2:
        stage = max(steps.stage_ms, key=lambda name: steps.own_ms(name)[slow].sum())
        yield Finding(
            share,
            f"{counted(int(slow.sum()), 'step')} took over {_STALL} times the usual for the same "
            f"shape, mostly in {stage}, which cost {share:.0%} of the time. Look for other work "
            f"on these cores{'' if steps.on_host else ', or for a compilation'}.",
        )


def _stages(steps: Steps, report: Data) -> Iterator[Finding]:
    shares = {stage: figures["share"] for stage, figures in report["stages"].items()}
    if (share := shares.get(facts.PREPARE, 0)) >= 1.5 * NOTABLE:
        yield Finding(
            share,
            f"{facts.PREPARE} takes {share:.0%} of the time. That is the host's work, and much of "
            "it is the same for any batch: send more requests at once, up to a higher "
            "max_num_seqs.",
        )
    if steps.stage_times_hold and (share := shares[facts.SAMPLER]) >= NOTABLE:
        yield Finding(
            share,
            f"{facts.SAMPLER} takes {share:.0%} of the time. top_p, top_k, penalties and logprobs "
            "each add passes over the vocabulary: drop those that requests do not need.",
        )
    if steps.stage_times_hold and (share := shares[facts.POST_PROCESS]) >= 1.5 * NOTABLE:
        yield Finding(
            share,
            f"{facts.POST_PROCESS} takes {share:.0%} of the time, reading results back and "
            "applying stop rules. Fewer logprobs and stop sequences make it shorter.",
        )


def _engine(steps: Steps, report: Data) -> Iterator[Finding]:
    between = report["between_steps_ms"] or 0
    if (share := ratio(between, between + report["step"]["total_ms"])) >= 1.5 * NOTABLE:
        yield Finding(
            share,
            f"While requests were running, {share:.0%} of the time passed between the runner's "
            "stages: look at the engine's scheduler, tokenizer and output."
            + ("" if steps.on_host else " With enable_overlap, a Gaudi works during that time."),
        )


def _prompts(steps: Steps, report: Data) -> Iterator[Finding]:
    decode, mixed = report["kinds"].get("decode"), report["kinds"].get("mixed")
    if not decode or not mixed or mixed["p50_ms"] <= max(_STALL * decode["p50_ms"], _FELT_MS):
        return
    if budget_is_spent(steps).mean() >= MOSTLY:
        return  # the advice is then to raise it
    if (often := ratio(mixed["count"], mixed["count"] + decode["count"])) >= 0.01:
        yield Finding(
            often,
            f"Prompts hold up running requests: {often:.0%} of their steps are mixed, and take "
            f"{mixed['p50_ms']:,.1f} ms against {decode['p50_ms']:,.1f} ms. A lower "
            "max_num_batched_tokens shortens these pauses, and delays first tokens.",
        )


def _ops(steps: Steps, report: Data) -> Iterator[Finding]:
    for kind, figures in report["kinds"].items():
        ops = [op for op in report["ops"] if op["kind"] == kind]
        weight = ratio(figures["total_ms"], report["step"]["total_ms"])
        if not ops or weight < NOTABLE:
            continue
        top, share = ops[0], ratio(ops[0]["total_ms"], figures["total_ms"])
        rates = (
            f", at {top['gb_per_s']:,.1f} GB/s and {top['gflop_per_s']:,.0f} GFLOP/s. If neither "
            "is near the device's limit, the kernel has room"
            if top["gb_per_s"] and top["gflop_per_s"]
            else ""
        )
        yield Finding(weight * share / 10, f"{top['op']} takes {share:.0%} of {kind} time{rates}.")
        for op in ops:
            times = [layer["total_ms"] / layer["calls"] for layer in op["layers"]]
            if op["calls"] < _LEAST_CALLS * len(times):
                continue
            if len(times) > 2 and max(times) > 2 * (usual := float(np.median(times))) > 0:
                slowest = op["layers"][int(np.argmax(times))]
                yield Finding(
                    ratio(slowest["total_ms"], report["step"]["total_ms"]),
                    f"In {kind} steps, {op['op']} takes {max(times) / usual:.1f} times as long in "
                    f"layer {slowest['layer']} as in the median layer.",
                )


RULES: Final = (_slow_first_times, _stalls, _stages, _engine, _prompts, _ops)
