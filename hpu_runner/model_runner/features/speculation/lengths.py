"""How many tokens to draft for each request: the counts that give the most tokens a second."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpu_runner.forward_meta.meta import Indices, Ints

Chances = NDArray[np.floating[Any]]

_LEAST_GAIN = 1.05  # the costs are rough, and a step with drafts cannot overlap with the next


@dataclass(frozen=True)
class DraftCosts:
    """Times, in decode steps of one row. They are never measured, so every run drafts alike."""

    ridge_rows: float  # as `Backend.ridge_rows`
    draft_pass: float = 0.0  # a draft model's step of one row

    def step(self, rows: Any) -> Any:
        """A roofline with a round corner: few rows share the time to read the weights."""
        return np.hypot(self.ridge_rows, rows) / math.hypot(self.ridge_rows, 1)

    def catch_up(self, tokens: Any) -> Any:
        """A draft model's prefill."""
        return tokens / self.ridge_rows * self.draft_pass

    def saved(self, rows: int, counts: Ints, accepted: int) -> float:
        """What a step of `rows` requests gained by drafts of these lengths. It may have lost."""
        spent = self._with_drafts(rows, counts.sum(), counts.max(initial=1))
        return float((1 + accepted / rows) * self.step(rows) - spent)

    def least_chance(self, rows: int) -> float:
        """A draft that is less likely to be accepted slows a step of this many rows."""
        return float(rows * (self.step(rows + 1) / self.step(rows) - 1))

    def best_lengths(self, chances: Chances, rows: int, room: int) -> Indices:
        """[n] lengths, at most `room` in all, for n of a step's `rows` requests.

        `chances` [n, k] is how likely each draft is to be accepted, with all before it.
        """
        order = np.argsort(-chances, axis=None, kind="stable")[:room]
        requests, columns = np.divmod(order, chances.shape[1])
        drafts, passes = np.arange(1, len(order) + 1), np.maximum.accumulate(columns) + 1
        times = self._with_drafts(rows, drafts, passes)
        gains = (1 + chances.take(order).cumsum() / rows) * self.step(rows) / times
        taken = int(gains.argmax()) + 1 if gains.max() > _LEAST_GAIN else 0
        return np.bincount(requests[:taken], minlength=len(chances))

    def _with_drafts(self, rows: int, drafts: Any, passes: Any) -> Any:
        return self.step(rows + drafts) + self.draft_pass * passes * self.step(drafts / passes)
