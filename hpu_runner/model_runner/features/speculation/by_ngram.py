"""Drafts by n-grams: find a request's last tokens earlier in its text, and guess what followed."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from hpu_runner.forward_meta.meta import Indices, Ints
from hpu_runner.model_runner.checked import CheckedRequest
from hpu_runner.model_runner.feature import FeatureSetup
from hpu_runner.model_runner.features.speculation.lengths import DraftCosts
from hpu_runner.model_runner.features.speculation.proposer import Proposer

# The lengths of match that are looked for, and how often the next token matches too. The rates
# are those of SmolLM2-1.7B on the benchmark's tuning prompts, and each request amends its own.
_MATCHES = (1, 2, 3, 4, 6, 8, 12, 16)
_USUAL_RATES = (0.19, 0.4, 0.65, 0.73, 0.85, 0.87, 0.95, 0.97)
_MEMORY = 12  # guesses, after which the usual rate is mostly forgotten
_KINDS = [max(bisect_left(_MATCHES, n + 1) - 1, 0) for n in range(128)]  # by length of match
_TOKEN_BYTES = 4


def longest_match(text: bytes | bytearray, first_kind: int = 0) -> tuple[int, int]:
    """The longest of `_MATCHES` with which the text's end came before, and where that last ended.

    Both count tokens. They are 0 if there is none.
    """
    found, stop = (0, 0), len(text) - _TOKEN_BYTES
    for length in _MATCHES[first_kind:]:
        size = length * _TOKEN_BYTES
        at = text.rfind(text[-size:], 0, stop)
        while at > 0 and at % _TOKEN_BYTES:  # across the borders of tokens
            at = text.rfind(text[-size:], 0, at + size - 1)
        if at < 0:
            break
        stop = at + size
        found = length, stop // _TOKEN_BYTES
    return found


@dataclass(slots=True)
class _Request:
    """One request's text, and how its guesses have fared, whether they were verified or not."""

    text: bytearray = field(default_factory=bytearray)
    rates: list[float] = field(default_factory=lambda: list(_USUAL_RATES))
    guess: list[int] = field(default_factory=list)  # at what follows `text`
    match: int = 0  # the length of the match that it came from

    def catch_up(self, tokens: Ints) -> None:
        new = tokens[len(self.text) // _TOKEN_BYTES :]
        self.text += new.tobytes()
        for guessed, token, kind in zip(self.guess, new, _KINDS[self.match :], strict=False):
            self.rates[kind] += (bool(guessed == token) - self.rates[kind]) / _MEMORY
            if guessed != token:
                break

    def guess_next(self, tokens: Ints, count: int, first_kind: int) -> None:
        self.match, end = longest_match(self.text, first_kind)
        # A match that runs into the text's end is a loop, which is taken to go on.
        self.guess = (tokens[end : end + count].tolist() * count)[:count] if end else []

    def step_chances(self) -> list[float]:
        """Of each guessed token, if those before it are right."""
        return [self.rates[kind] for kind in _KINDS[self.match : self.match + len(self.guess)]]


class NgramDrafts(Proposer):
    """Looks for matches on the host, and asks nothing of the device."""

    def __init__(self, setup: FeatureSetup, most: int, costs: DraftCosts) -> None:
        super().__init__(setup, most, costs)
        self._requests: dict[int, _Request] = {}  # by slot

    def join(self, slot: int, request: CheckedRequest) -> bool:
        self._requests[slot] = _Request()
        return super().join(slot, request)

    def propose(
        self, slots: Indices, lengths: Indices, room: int
    ) -> Iterator[tuple[int, list[int]]]:
        first_kind = bisect_left(_USUAL_RATES, self.costs.least_chance(len(slots)))
        matched = {}
        for index, (slot, length) in enumerate(zip(slots.tolist(), lengths.tolist(), strict=True)):
            request, tokens = self._requests[slot], self.table.tables.token_ids[slot, :length]
            request.catch_up(tokens)
            request.guess_next(tokens, self.most, first_kind)
            if request.guess:
                matched[index] = request
        if matched:
            chances = np.cumprod([request.step_chances() for request in matched.values()], axis=1)
            counts = self.costs.best_lengths(chances, len(slots), room).tolist()
            for (index, request), count in zip(matched.items(), counts, strict=True):
                if count:
                    yield index, request.guess[:count]
