"""Speculation: where drafts come from. `model_runner/drafts.py` verifies them."""

from __future__ import annotations

from collections.abc import Sequence

from hpu_runner.model_runner.draft_model import DraftModel
from hpu_runner.model_runner.feature import Feature, Setting
from hpu_runner.model_runner.features.sampling import Sampling
from hpu_runner.model_runner.features.speculation.by_model import ModelDrafts
from hpu_runner.model_runner.features.speculation.by_ngram import NgramDrafts
from hpu_runner.model_runner.features.speculation.lengths import Costs

_EXPERTS_RIDGE_ROWS = 2  # a further row of a small step mostly has other experts read for it


def proposer(
    setting: Setting,
    others: Sequence[Feature],
    most: int,
    ridge_rows: int,
    model: DraftModel | None,
) -> Feature:
    """The feature that drafts up to `most` tokens a request: with `model`, or else by n-grams."""
    if setting.info.num_experts:
        ridge_rows = _EXPERTS_RIDGE_ROWS
    if model is None:
        return NgramDrafts(setting, most, Costs(ridge_rows))
    sampling = next(feature for feature in others if isinstance(feature, Sampling))
    return ModelDrafts(setting, most, Costs(ridge_rows, model.pass_cost), model, sampling)
