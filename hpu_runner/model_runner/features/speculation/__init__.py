"""Speculation: where drafts come from. `model_runner/drafts.py` verifies them."""

from __future__ import annotations

from collections.abc import Sequence

from hpu_runner.model_runner.draft_model import DraftModel
from hpu_runner.model_runner.feature import Feature, FeatureSetup
from hpu_runner.model_runner.features.sampling import Sampling
from hpu_runner.model_runner.features.speculation.by_model import ModelDrafts
from hpu_runner.model_runner.features.speculation.by_ngram import NgramDrafts
from hpu_runner.model_runner.features.speculation.lengths import DraftCosts

_EXPERTS_RIDGE_ROWS = 2  # a further row of a small step mostly has other experts read for it


def proposer(
    setup: FeatureSetup,
    others: Sequence[Feature],
    most: int,
    ridge_rows: int,
    model: DraftModel | None,
) -> Feature:
    """The feature that drafts up to `most` tokens a request: with `model`, or else by n-grams."""
    if setup.info.num_experts:
        ridge_rows = _EXPERTS_RIDGE_ROWS
    if model is None:
        return NgramDrafts(setup, most, DraftCosts(ridge_rows))
    sampling = next(feature for feature in others if isinstance(feature, Sampling))
    return ModelDrafts(setup, most, DraftCosts(ridge_rows, model.pass_cost), model, sampling)
