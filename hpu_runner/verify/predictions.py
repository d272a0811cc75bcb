"""What a model predicts at each position of a request, and how far apart two predictions are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from hpu_runner.forward_meta.meta import Floats

REPORTED = 20  # the likeliest tokens that each side reports
_COMPARED = 8  # those of the reference's that are looked up on the other side


@dataclass(frozen=True)
class Prediction:
    """One position's log-probabilities."""

    logprob: float  # of the token that both sides were given next
    top: dict[int, float]  # by token id, likeliest first

    def minus(self, exact: Prediction) -> list[float]:
        """The differences for `exact`'s likeliest tokens, and then for the next token."""
        least = min(self.top.values())  # a token that is not reported is at most this likely
        differences = [
            self.top.get(token, min(least, logprob)) - logprob
            for token, logprob in islice(exact.top.items(), _COMPARED)
        ]
        return [*differences, self.logprob - exact.logprob]

    @property
    def shortfall(self) -> float:
        """How far the next token is below the likeliest."""
        return max(self.top.values()) - self.logprob


@dataclass(frozen=True)
class Transcript:
    """One request as a back end served it."""

    prompt: list[int]
    output: list[int]
    predictions: list[Prediction]  # of its last tokens: the output, and any that were scored
    lora: str | None = None


def differences(predictions: Sequence[Prediction], exact: Sequence[Prediction]) -> Floats:
    """[predictions, compared tokens]"""
    pairs = zip(predictions, exact, strict=True)
    return np.array([got.minus(wanted) for got, wanted in pairs], np.float32)
