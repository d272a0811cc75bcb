"""One output's place in its grammar: which tokens may come next, and whether it is complete."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np

from hpu_runner.forward_meta.meta import Ints
from hpu_runner.forward_meta.sampling import bitmask_of
from hpu_runner.text.limited_worker import MAX_ERROR_CHARACTERS

if TYPE_CHECKING:
    from llguidance import LLMatcher


def explain(matcher: LLMatcher) -> str:
    """A matcher's error, in one line."""
    if matcher.get_error().startswith("NoExtension"):
        return "no token of this model leads to a text that it allows"
    words = matcher.get_error().removesuffix("<non-verbose/>").split()
    return " ".join(words)[:MAX_ERROR_CHARACTERS]


class Constraint:
    """One output's grammar state. `end_tokens` are allowed wherever the output is complete."""

    def __init__(
        self, matcher: LLMatcher, end_tokens: Collection[int], vocab_size: int, *, rolls_back: bool
    ) -> None:
        self._matcher, self._rolls_back = matcher, rolls_back
        self._end_tokens, self._ends = end_tokens, bitmask_of(list(end_tokens), vocab_size)
        self._extra_token = divmod(vocab_size, 8)  # the matcher's own end token: byte and bit
        self.is_over = False
        self.error: str | None = None

    def bitmask(self, drafts: Sequence[int] = ()) -> Ints:
        """[1 + drafts, W] for the next token, and for the one after each draft.

        A row that no token should come from allows all, and `consume` then drops its token.
        """
        first = self._row(self._matcher)
        if not drafts:
            return first[None]
        rows = np.full((1 + len(drafts), len(first)), -1, np.int32)
        rows[0] = first
        ahead, taken = self._matcher if self._rolls_back else self._matcher.deep_copy(), 0
        while taken < len(drafts) and ahead.try_consume_tokens([drafts[taken]]):
            taken += 1
            rows[taken] = self._row(ahead)
        if self._rolls_back:
            ahead.rollback(taken)
        return rows

    def consume(self, tokens: Sequence[int]) -> int:
        """Move on by sampled tokens. Returns how many of them belong to the output."""
        matcher = self._matcher
        for count, token in enumerate(tokens):
            if token in self._end_tokens and not matcher.is_error():
                return count + 1  # and the runner has ended the request
            taken = matcher.try_consume_tokens([token])
            if not taken or matcher.is_stopped():
                self.is_over = True
                if matcher.is_error():
                    self.error = explain(matcher)
                elif not taken and self._allowed(matcher) is not None:
                    self.error = f"token {token} was sampled, which it forbids"
                return count + taken
        return len(tokens)

    def _row(self, matcher: LLMatcher) -> Ints:
        allowed = self._allowed(matcher)
        return np.full_like(self._ends, -1) if allowed is None else allowed

    def _allowed(self, matcher: LLMatcher) -> Ints | None:
        """[W], or None if nothing can follow."""
        if not matcher.is_stopped():
            bits, (byte, bit) = matcher.compute_bitmask(), self._extra_token
            allowed: Ints = np.frombuffer(bits, np.int32, len(self._ends))
            if not bits[byte] >> bit & 1:
                return allowed
            if int.from_bytes(bits, "little").bit_count() > 1:  # it is whole, and could go on
                return allowed | self._ends
        return None
