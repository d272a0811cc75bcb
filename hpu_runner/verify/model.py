"""A model's results on a back end, against `reference` on the same tokens.

No tolerance is a constant. Each is a multiple of what rounding does to this very model.
P: predictions, or pooled texts.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from hpu_runner.config import RunnerConfig
from hpu_runner.forward_meta.meta import Floats
from hpu_runner.verify.noise import row_sizes
from hpu_runner.verify.precision import precision_of
from hpu_runner.verify.predictions import Prediction, Transcript, differences
from hpu_runner.verify.reference import SCALE_CHANGE, Sensitivity, expect_pooled, expect_predictions
from hpu_runner.verify.report import Check, judged
from hpu_runner.verify.routers import Mask

# Multiples of the reference's own error under noise, of which a right back end has about 1.
_MEAN_FACTOR = 2.0
_WORST_FACTOR = 3.0
_STANDARD_ERRORS = 4.0
_FEWEST = 8  # predictions from which a mean says something

_Groups = Mapping[str, Mask]  # [P] each. Different kernels make them, so each is judged alone.


def compare_predictions(config: RunnerConfig, transcripts: Sequence[Transcript]) -> list[Check]:
    exact, sensitivity = expect_predictions(config, transcripts)
    actual = [prediction for each in transcripts for prediction in each.predictions]
    # Each prediction's request, and its token's index in the output: negative in the prompt.
    places = [
        (request, len(each.output) - len(each.predictions) + at)
        for request, each in enumerate(transcripts)
        for at in range(len(each.predictions))
    ]
    index = np.array([at for _, at in places])
    groups = {"prefill": index <= 0, "decode": index > 0}
    if min(group.sum() for group in groups.values()) < _FEWEST:
        groups = {"all": np.ones(len(index), np.bool_)}
    found = differences(actual, exact)
    return [
        _check_tokens(exact, places, sensitivity),
        _check_errors("log-probabilities", "positions", found, sensitivity, groups),
        _check_scale(config, found, sensitivity, groups),
    ]


def compare_pooled(
    config: RunnerConfig, job: str, prompts: list[list[int]], pooled: Floats
) -> list[Check]:
    exact, sensitivity = expect_pooled(config, prompts)
    name = "embeddings" if job == "embed" else "scores"
    found, groups = pooled - exact, {"all": np.ones(len(exact), np.bool_)}
    # A score is a logit, whose error does not shrink when it happens to be near 0.
    size = max(float(abs(exact).max()), float(job != "embed"))
    return [
        _check_errors(name, "texts", found, sensitivity, groups, size),
        _check_scale(config, found, sensitivity, groups),
    ]


def _worst_rounding(sensitivity: Sensitivity) -> float:
    """The largest error that noise causes without a change of expert."""
    errors = row_sizes(sensitivity.to_rounding)[:, 0]
    # In a deep model nearly every token meets a near tie, and too few are left to show the tail.
    return float(errors[~sensitivity.router_ties].max(initial=3 * np.median(errors)))


def _allowed_errors(sensitivity: Sensitivity) -> Floats:
    """[P]. A token that attends to a near tie may be further off by what that tie can do to it."""
    own = _WORST_FACTOR * _worst_rounding(sensitivity)
    return np.where(
        sensitivity.router_ties, np.inf, own + row_sizes(sensitivity.to_rerouting)[:, 0]
    )


def _check_tokens(
    exact: Sequence[Prediction], places: Sequence[tuple[int, int]], sensitivity: Sensitivity
) -> Check:
    """Each token that the back end chose is the reference's choice, or at a near tie with it."""
    equal, near_ties, wrong = 0, 0, []
    allowances = 2 * _allowed_errors(sensitivity)  # each of the two tokens has its error
    for prediction, (request, at), allowed in zip(exact, places, allowances, strict=True):
        if at < 0:
            continue
        if prediction.shortfall <= 0:
            equal += 1
        elif prediction.shortfall <= allowed:
            near_ties += 1
        else:
            wrong.append(f"token {at} of request {request}")
    detail = f"{equal} equal, {near_ties} at a near tie"
    if wrong:
        detail += f", {len(wrong)} wrong; the first is {wrong[0]}"
    figures = {"equal": equal, "near_ties": near_ties, "wrong": len(wrong)}
    return judged("greedy tokens", equal > 0 and not wrong, detail, **figures)


def _check_errors(
    name: str,
    what: str,
    found: Floats,
    sensitivity: Sensitivity,
    groups: _Groups,
    unit: float = 1.0,
) -> Check:
    """The error and the group's mean error that come closest to their tolerances, in `unit`s."""
    # The reference is as right with its near ties settled the other way.
    errors = np.minimum(row_sizes(found), row_sizes(found - sensitivity.to_rerouting))[:, 0]
    rounding, allowed = row_sizes(sensitivity.to_rounding)[:, 0], _allowed_errors(sensitivity)
    ties, worst_rounding = sensitivity.router_ties, _worst_rounding(sensitivity)
    at = (errors / allowed).argmax()
    error, tolerance = float(errors[at]) / unit, float(allowed[at]) / unit
    if ties.all():
        error, tolerance = 0.0, _WORST_FACTOR * worst_rounding / unit

    capped = ties | (row_sizes(sensitivity.to_rerouting)[:, 0] > worst_rounding)

    def mean(sizes: Floats, group: Mask) -> float:
        """What a near tie upsets still counts, up to the most that rounding alone does."""
        return (
            float(np.where(capped, np.minimum(sizes, worst_rounding), sizes)[group].mean()) / unit
        )

    means = {
        label: (mean(errors, group), _MEAN_FACTOR * mean(rounding, group))
        for label, group in groups.items()
    }
    label, mean_error, mean_tolerance = _closest(means)
    detail = (
        f"{len(errors)} {what}: error {error:.1e} of {tolerance:.1e} allowed, "
        f"mean {mean_error:.1e} of {mean_tolerance:.1e}{label}"
    )
    if ties.any():
        detail += f"; {ties.sum()} at a router's near tie count in the mean alone"
    return judged(
        name,
        error <= tolerance and mean_error <= mean_tolerance,
        detail,
        error=error,
        tolerance=tolerance,
        mean_error=mean_error,
        mean_tolerance=mean_tolerance,
        compared=len(errors),
        router_ties=int(ties.sum()),
    )


def _check_scale(
    config: RunnerConfig, found: Floats, sensitivity: Sensitivity, groups: _Groups
) -> Check:
    """How much of the error points the way that another attention scale would move the results.

    Rounding errors point anywhere, so this finds a wrong scale whose effect is smaller than theirs.
    """
    name, direction = "attention scale", sensitivity.to_scale
    lengths = np.square(direction).sum(axis=1)
    estimates = {}
    for label, group in groups.items():
        telling = group & (lengths > 0)  # a token that sees one key ignores the scale
        if telling.sum() >= _FEWEST:
            each = SCALE_CHANGE * (found * direction).sum(axis=1)[telling] / lengths[telling]
            off = float(np.median(each))  # which a few changes of expert do not move
            standard_error = 1.86 * float(np.median(abs(each - off))) / len(each) ** 0.5
            bias = precision_of(config.dtype, config.quantization).scale_tolerance
            estimates[label] = (off, bias + _STANDARD_ERRORS * standard_error)
    if not estimates:
        return Check(name, "not checked", "the limits leave too few positions")
    label, off, tolerance = _closest(estimates)
    detail = f"off by {off:+.2%}, of {tolerance:.2%} allowed{label}"
    return judged(name, abs(off) <= tolerance, detail, error=abs(off), tolerance=tolerance)


def _closest(by_group: Mapping[str, tuple[float, float]]) -> tuple[str, float, float]:
    """Of each group's (error, tolerance), the one that fares worst, after words that name it."""
    label = max(by_group, key=lambda label: abs(by_group[label][0]) / by_group[label][1])
    return "" if label == "all" else f" in {label}", *by_group[label]
