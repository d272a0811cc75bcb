"""How many tokens to draft for each request: as many as raise the step's tokens for its time."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hpu_runner.forward_meta.meta import Indices

Chances = NDArray[np.float64]

_LEAST_GAIN = 1.05  # the costs are rough, and a step with drafts cannot overlap with the next


@dataclass(frozen=True)
class Costs:
    """Times, in decode steps of one row. They are never measured, so every run drafts alike."""

    row: float  # each further row of a step
    draft_pass: float = 0.0  # a draft model's step of one row

    def step(self, rows: int) -> float:
        return 1 + self.row * (rows - 1)

    def least_chance(self, rows: int) -> float:
        """A draft that is less likely to be accepted slows a step of this many rows."""
        return self.row * rows / self.step(rows)

    def best_lengths(self, chances: Chances, rows: int, room: int) -> Indices:
        """[n] lengths, at most `room` in all, for n of a step's `rows` requests.

        `chances` [n, k] is how likely each draft is to be accepted, with all before it.
        """
        order = np.argsort(-chances, axis=None, kind="stable")[:room]
        requests, columns = np.divmod(order, chances.shape[1])
        drafts, passes = np.arange(1, len(order) + 1), np.maximum.accumulate(columns) + 1
        drafting = self.draft_pass * (passes + self.row * (drafts - passes))
        times = self.step(rows) + self.row * drafts + drafting
        gains = (1 + chances.take(order).cumsum() / rows) * self.step(rows) / times
        taken = int(gains.argmax()) + 1 if gains.max() > _LEAST_GAIN else 0
        return np.bincount(requests[:taken], minlength=len(chances))
