"""What a profile says, in words: first how far to trust it, then what to change, largest first."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Final, NamedTuple

import numpy as np

from hpu_runner.profiling import facts
from hpu_runner.profiling.reports.steps import Array, Steps
from hpu_runner.profiling.reports.summary import Data, ratio, summarize

_NOTABLE: Final = 0.1  # a share of the time, or of the tokens, that is worth a sentence
_TOKEN_GRAIN: Final = 16  # suggested token buckets are multiples of this
_LEAST_CALLS: Final = 20  # of a layer, before it is called slow
_STALL: Final = 3  # times the usual
_FELT_MS: Final = 20  # a shorter hitch in a stream of tokens goes unnoticed


class _Finding(NamedTuple):
    weight: float  # roughly the share of the time at stake; it only orders the findings
    text: str


def full_report(steps: Steps) -> Data:
    report = summarize(steps)
    return report | {"findings": _findings(steps, report)}


def _findings(steps: Steps, report: Data) -> list[str]:
    rules = (
        *(_padding, _missed_shapes, _slow_first_times, _stalls, _stages, _idle),
        *(_engine, _prompts, _cache, _device, _ops),
    )
    found = sorted((finding for rule in rules for finding in rule(steps, report)), reverse=True)
    advice = [finding.text for finding in found] or [_all_clear(steps, report)]
    return [*_caveats(steps, report), *advice]


def _all_clear(steps: Steps, report: Data) -> str:
    stage, figures = max(report["stages"].items(), key=lambda item: item[1]["share"])
    text = f"Nothing stands out. {stage} takes {figures['share']:.0%} of the time."
    if stage == facts.MODEL and steps.details and not report["ops"]:
        text += " HPU_PROFILE_OPS=1 breaks it down by op and layer."
    return text


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _caveats(steps: Steps, report: Data) -> Iterator[str]:
    if steps.details and steps.details.counts:  # which only `sim` keeps
        yield (
            "The card was simulated. Its shapes, padding and counters are what a Gaudi would be "
            "sent, but its times are the simulator's own."
        )
    if report["sync_mode"] is False:
        yield (
            "Sync mode was off, so on a Gaudi the stage times mislead: the device's work lands on "
            "the stage that next waits for it. Record with HPU_PERF_BREAKDOWN_SYNC_MODE=1. (The "
            "cpu and reference back ends work in line, and their times hold.)"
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


def _padding(steps: Steps, report: Data) -> Iterator[_Finding]:
    if not (details := steps.details):
        return
    all_tokens = int(details.padded[:, [0, 2]].sum())
    for axis, name, noun, grain in (
        (0, "encoder_tokens", "prefill tokens", _TOKEN_GRAIN),
        (2, "decoder_rows", "decode rows", 1),
    ):
        totals = report["padding"][name]
        if totals["share"] < _NOTABLE:
            continue
        wasted = totals["padded"] - totals["real"]
        size, saved = _best_new_bucket(details.real[:, axis], details.padded[:, axis], grain)
        advice = (
            f": add a bucket at {size}, which leaves "
            f"{ratio(wasted - saved, totals['padded'] - saved):.0%}. "
            "`hpu-runner profile plan` fits all the buckets to this traffic"
        )
        yield _Finding(
            ratio(wasted, all_tokens),
            f"{totals['share']:.0%} of {noun} are padding{advice if saved else ''}.",
        )
    for name, part in (("encoder_blocks", "prefill"), ("decoder_blocks", "decode")):
        if (share := report["padding"][name]["share"]) >= 3 * _NOTABLE:
            yield _Finding(
                share / 10,
                f"{share:.0%} of the KV blocks that {part} attention reads are padding: "
                "`hpu-runner profile plan` fits the block lists to this traffic.",
            )


def _best_new_bucket(real: Array, padded: Array, grain: int) -> tuple[int, int]:
    """The one more size that saves the most padding, and how much. It takes the steps that fit
    in it and now get a larger one."""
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


def _missed_shapes(steps: Steps, report: Data) -> Iterator[_Finding]:
    new, total = report["new_shapes"], report["step"]["total_ms"]
    if steps.details and new["count"]:
        yield _Finding(
            1 + ratio(new["total_ms"], total),
            f"{counted(new['count'], 'step')} met a shape that warmup had not compiled, and took "
            f"{ratio(new['total_ms'], total):.0%} of the time (the slowest "
            f"{new['slowest'][0]['ms']:,.1f} ms). Every request in flight waits for a compilation: "
            "leave warmup on, and set strict_shapes to make a miss an error.",
        )


def _slow_first_times(steps: Steps, report: Data) -> Iterator[_Finding]:
    """A text log does not say what compiled."""
    total, slow = report["step"]["total_ms"], steps.step_ms > _STALL * steps.usual_ms
    if not steps.details and (slow := slow & steps.new_shape).any():
        extra = float((steps.step_ms - steps.usual_ms)[slow].sum())
        yield _Finding(
            ratio(extra, total),
            f"{counted(int(slow.sum()), 'shape')} took over {_STALL} times as long the first time "
            f"as later, {extra:,.0f} ms in all ({ratio(extra, total):.0%} of the time). On a Gaudi "
            "that is a compilation: widen the warmup (HPU_WARMUP_BUCKET, HPU_WARMUP_MODEL_LEN).",
        )


def _stalls(steps: Steps, report: Data) -> Iterator[_Finding]:
    slow = ~steps.new_shape & (steps.step_ms > _STALL * steps.usual_ms)
    share = ratio((steps.step_ms - steps.usual_ms)[slow].sum(), report["step"]["total_ms"])
    if share >= _NOTABLE / 2:
        stage = max(steps.stage_ms, key=lambda name: steps.own_ms(name)[slow].sum())
        yield _Finding(
            share,
            f"{counted(int(slow.sum()), 'step')} took over {_STALL} times the usual for the same "
            f"shape, mostly in {stage}, which cost {share:.0%} of the time. Look for other work "
            "on these cores, or for a compilation.",
        )


def _stages(steps: Steps, report: Data) -> Iterator[_Finding]:
    shares = {stage: figures["share"] for stage, figures in report["stages"].items()}
    if (share := shares.get(facts.PREPARE, 0)) >= 1.5 * _NOTABLE:
        yield _Finding(
            share,
            f"{facts.PREPARE} takes {share:.0%} of the time. That is the host's work, and much of "
            "it is the same for any batch: send more requests at once, up to a higher "
            "max_num_seqs.",
        )
    if steps.sync_mode and (share := shares[facts.SAMPLER]) >= _NOTABLE:
        yield _Finding(
            share,
            f"{facts.SAMPLER} takes {share:.0%} of the time. top_p, top_k, penalties and logprobs "
            "each add passes over the vocabulary: drop those that requests do not need.",
        )
    if steps.sync_mode and (share := shares[facts.POST_PROCESS]) >= 1.5 * _NOTABLE:
        yield _Finding(
            share,
            f"{facts.POST_PROCESS} takes {share:.0%} of the time, reading results back and "
            "applying stop rules. Fewer logprobs and stop sequences make it shorter.",
        )


def _idle(steps: Steps, report: Data) -> Iterator[_Finding]:
    if idle := report["kinds"].get("idle"):
        share = ratio(idle["total_ms"], report["step"]["total_ms"])
        if share >= _NOTABLE:
            yield _Finding(
                share,
                f"{share:.0%} of the time went to steps of padding alone, run for other ranks' "
                "sake: spread requests more evenly over the data-parallel ranks.",
            )


def _engine(steps: Steps, report: Data) -> Iterator[_Finding]:
    between = report["between_steps_ms"] or 0
    if (share := ratio(between, between + report["step"]["total_ms"])) >= 1.5 * _NOTABLE:
        yield _Finding(
            share,
            f"While requests were running, {share:.0%} of the time passed between the runner's "
            "stages: look at the engine's scheduler, tokenizer and output.",
        )


def _prompts(steps: Steps, report: Data) -> Iterator[_Finding]:
    decode, mixed = report["kinds"].get("decode"), report["kinds"].get("mixed")
    if not decode or not mixed or mixed["p50_ms"] <= max(_STALL * decode["p50_ms"], _FELT_MS):
        return
    if (often := ratio(mixed["count"], mixed["count"] + decode["count"])) >= 0.01:
        yield _Finding(
            often,
            f"Prompts hold up running requests: {often:.0%} of their steps are mixed, and take "
            f"{mixed['p50_ms']:,.1f} ms against {decode['p50_ms']:,.1f} ms. A lower "
            "max_num_batched_tokens shortens these pauses, and delays first tokens.",
        )


def _cache(steps: Steps, report: Data) -> Iterator[_Finding]:
    if not (details := steps.details):
        return
    # With room for a full batch at full length, no request ever waits for a block.
    ample = min(
        limits["max_num_seqs"] * -(-limits["max_model_len"] // limits["block_size"])
        for limits in details.limits
    )
    tight = (details.kv_share >= 0.9) & (details.kv_total < ample)
    if (often := float(tight.mean())) >= _NOTABLE:
        yield _Finding(
            often,
            f"Requests held over 90% of the KV cache in {often:.0%} of the steps. Unless they "
            "share prefixes, others then wait, or are preempted and computed again: raise "
            "num_blocks.",
        )


def _device(steps: Steps, report: Data) -> Iterator[_Finding]:
    for counter, what, expected in (
        ("host_syncs", "waited for the device", facts.POST_PROCESS),
        ("cpu_fallbacks", "ran an op that the device lacks", None),
    ):
        if counter == "host_syncs" and report["ops"]:
            continue  # the breakdown itself waits after every op
        for stage, total in report["device"].get(counter, {}).items():
            if total > (len(steps) if stage == expected else 0):
                yield _Finding(
                    ratio(total, len(steps)),
                    f"The host {what} {counted(total, 'time')} in {stage}, over "
                    f"{counted(len(steps), 'step')}. A step needs only one wait, in "
                    f"{facts.POST_PROCESS}; any other leaves the device idle.",
                )


def _ops(steps: Steps, report: Data) -> Iterator[_Finding]:
    for kind, figures in report["kinds"].items():
        ops = [op for op in report["ops"] if op["kind"] == kind]
        weight = ratio(figures["total_ms"], report["step"]["total_ms"])
        if not ops or weight < _NOTABLE:
            continue
        top, share = ops[0], ratio(ops[0]["total_ms"], figures["total_ms"])
        rates = (
            f", at {top['gb_per_s']:,.1f} GB/s and {top['gflop_per_s']:,.0f} GFLOP/s. If neither "
            "is near the device's limit, the kernel has room"
            if top["gb_per_s"] and top["gflop_per_s"]
            else ""
        )
        yield _Finding(weight * share / 10, f"{top['op']} takes {share:.0%} of {kind} time{rates}.")
        for op in ops:
            times = [layer["total_ms"] / layer["calls"] for layer in op["layers"]]
            if op["calls"] < _LEAST_CALLS * len(times):
                continue
            if len(times) > 2 and max(times) > 2 * (usual := float(np.median(times))) > 0:
                slowest = op["layers"][int(np.argmax(times))]
                yield _Finding(
                    ratio(slowest["total_ms"], report["step"]["total_ms"]),
                    f"In {kind} steps, {op['op']} takes {max(times) / usual:.1f} times as long in "
                    f"layer {slowest['layer']} as in the median layer.",
                )
