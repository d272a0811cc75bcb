"""Splits a profile into steps to fit buckets to, and steps of other requests to judge them on."""

from __future__ import annotations

from typing import Final, NamedTuple

import numpy as np

from hpu_runner.profiling.reports.steps import IDLE, Array, Details, Steps

LEAST_REQUESTS: Final = 100  # on each side
# Records name no requests. Those that ran at the split count as gone at the first step without a
# decode row, or once this many times their number have begun.
_TURNOVERS: Final = 3


class Holdout(NamedTuple):
    """The steps to fit a plan to, and the steps to judge it on."""

    fitted: Array  # step indices
    judged: Array
    requests: int  # that began on the side with fewer

    @property
    def is_enough(self) -> bool:
        return self.requests >= LEAST_REQUESTS


def hold_out(steps: Steps, details: Details) -> Holdout:
    """Each run's first half, and what follows once the requests of that half have left.

    Neighbouring steps share their requests, so a random split would judge a plan on its own.
    """
    decoding, sampled = details.decoding, details.output_rows - details.drafted
    # A prompt that ends in a step has a row of logits there.
    began = np.clip(sampled - decoding, 0, details.running - decoding)
    usable = (details.rank == details.rank.min()) & (steps.kind != IDLE)
    fitted, judged = [np.zeros(0, np.intp)], [np.zeros(0, np.intp)]
    for pid in np.unique(steps.pid[usable]):
        run = np.flatnonzero(usable & (steps.pid == pid))
        so_far = began[run].cumsum()
        middle = int(np.searchsorted(so_far, so_far[-1] / 2)) + 1
        turned_over = so_far[middle - 1] + _TURNOVERS * details.running[run[middle - 1]]
        gone = (decoding[run[middle:]] == 0) | (so_far[middle:] >= turned_over)
        fitted.append(run[:middle])
        judged.append(run[middle:][gone.cumsum() > 0])
    sides = np.concatenate(fitted), np.concatenate(judged)
    return Holdout(*sides, min(int(began[side].sum()) for side in sides))
