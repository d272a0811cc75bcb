"""What `profile plan` offers: a plan fitted to some steps, if it is faster on other requests."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from hpu_runner.errors import ConfigError
from hpu_runner.forward_meta.buckets.fitting import as_run, fit_to_traffic
from hpu_runner.forward_meta.buckets.plan import BucketPlan, most_decode_rows
from hpu_runner.forward_meta.buckets.planner import plan_buckets
from hpu_runner.forward_meta.shapes import Limits, StepShape
from hpu_runner.profiling.reports.holdout import LEAST_REQUESTS, hold_out
from hpu_runner.profiling.reports.steps import Array, Details, Steps, group_rows
from hpu_runner.profiling.reports.summary import Data, padding_shares

_LEAST_GAIN = 0.02  # a replay knows a step's totals and not its rows, so less proves nothing
_REPLAYED_STEPS = 300


@dataclass(frozen=True)
class Offer:
    """The plan that `profile plan` recommends, and the evidence for it."""

    default: BucketPlan
    plan: BucketPlan  # the one to use
    is_fitted: bool
    verdict: str
    padding: dict[str, Data]  # as recorded, and under each plan, on steps that were not fitted to
    calculated: Data | None = None  # the replay's times, if there was one


def offer_plan(steps: Steps, budget: int | None) -> Offer:
    """Without a win, the plan is the default, thinned out if `budget` is below its size."""
    details, limits = _one_run(steps)
    default = plan_buckets(limits, {})
    budget = len(default.warmup_shapes()) if budget is None else budget
    usual = fit_to_traffic(default, details.real[:0], budget)
    rival = "the default plan" + (f" thinned to {budget} buckets" if usual is not default else "")

    def offer(plan: BucketPlan, verdict: str, shown: Array) -> Offer:
        real, recorded = details.real[shown], steps.shape[shown, :4]
        padding = {
            "recorded": padding_shares(real.sum(axis=0), np.maximum(recorded, real).sum(axis=0)),
            "default": _padding(default, real),
            "fitted": _padding(plan, real),
        }
        return Offer(default, plan, plan is not usual, verdict, padding)

    split, every_step = hold_out(steps, details), np.arange(len(steps))
    if not split.is_enough:
        verdict = (
            f"Too little traffic to fit a plan: it takes {LEAST_REQUESTS} requests to fit it to "
            f"and {LEAST_REQUESTS} later ones to judge it on, and one side has {split.requests}."
        )
        return offer(usual, f"{verdict} Use {rival}.", every_step)

    fitted = fit_to_traffic(default, details.real[split.fitted], budget)
    plans = {"default": default, "fitted": fitted} | (
        {} if usual is default else {"thinned": usual}
    )
    try:
        times = _calculate(plans, details, split.judged)
    except ConfigError as error:  # such as no compiler to build the simulated card
        return offer(usual, f"A fitted plan cannot be judged: {error}. Use {rival}.", every_step)
    seconds = {name: np.array(each) for name, each in times["steps_s"].items()}
    ratios = seconds["fitted"] / seconds.get("thinned", seconds["default"])
    wins = ratios[0] <= 1 - _LEAST_GAIN and ratios.max() <= 1
    verdict = (
        f"On steps of later requests, a fitted plan takes {ratios[0]:.1%} of the time of {rival} "
        f"({ratios.min():.1%} to {ratios.max():.1%} over the assumptions). That is calculated for "
        f"{times['model']} on a Gaudi 2, not measured. "
    )
    verdict += "Use the fitted plan." if wins else f"It does not win, so use {rival}."
    if usual is not default:
        ratio = seconds["fitted" if wins else "thinned"][0] / seconds["default"][0]
        verdict += f" That takes {ratio:.1%} of the time of the whole default plan."
    return replace(offer(fitted if wins else usual, verdict, split.judged), calculated=times)


def _one_run(steps: Steps) -> tuple[Details, Limits]:
    if (details := steps.details) is None:
        raise ConfigError(
            "a text log has only padded sizes, and a plan needs the real ones: give the "
            ".jsonl records that this runner writes beside its log"
        )
    first, *others = details.limits
    for other in others:
        key = next(key for key in first if first[key] != other[key])
        raise ConfigError(
            f"these steps come from runs with different limits ({key} {first[key]} and "
            f"{other[key]}), and a plan is for one set: record each to a file of its own"
        )
    limits, real = Limits(**first), details.real
    # On a card, drafts that the decode part has no rows for run in the prefill part.
    crowded = (details.drafted > 0) & (real[:, 2] > most_decode_rows(limits))
    real[crowded, :2] += real[crowded, 2:]
    real[crowded, 2:] = 0
    tokens, _, rows, _ = real.max(axis=0)
    if tokens > limits.max_num_batched_tokens or rows > most_decode_rows(limits):
        raise ConfigError("the traffic has steps larger than these limits allow")
    return details, limits


def _calculate(plans: dict[str, BucketPlan], details: Details, judged: Array) -> Data:
    from hpu_runner.estimate.replay import RecordedStep, replay

    # At random, since even spacing could fall in step with the traffic.
    chosen = np.random.default_rng(0).permutation(judged)[:_REPLAYED_STEPS]
    recorded = [
        RecordedStep(StepShape(*details.real[at].tolist()), int(details.output_rows[at]))
        for at in chosen
    ]
    named = details.models[0] if len(details.models) == 1 else None
    model, times = replay(list(plans.values()), recorded, named, details.world_size)
    by_plan = dict(zip(plans, times, strict=True))
    return {
        "model": model,
        "steps": len(recorded),
        "steps_s": {name: each.steps.tolist() for name, each in by_plan.items()},
        "warmup_s": {name: each.warmup.tolist() for name, each in by_plan.items()},
    }


def _padding(plan: BucketPlan, real: Array) -> Data:
    """What the steps `real` [N, 4] would have under `plan`."""
    needs, ids = group_rows(real)
    run = np.array([as_run(plan, StepShape(*need)) for need in needs.tolist()], np.int64)
    return padding_shares(real.sum(axis=0), np.bincount(ids) @ run)
