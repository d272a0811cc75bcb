"""Tokens in, text out: never half a character, and never a piece of a stop string."""

from __future__ import annotations

import bisect
from collections.abc import Iterable

from hpu_runner.engine.tokenizer import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class TextStream:
    """The text moves through three stages: open (the next token may still change it), held (it
    may be the start of a stop string), and released."""

    def __init__(self, tokenizer: Tokenizer, stops: Iterable[str] = (), min_tokens: int = 0):
        self._tokenizer = tokenizer
        self._stops = sorted(stops)
        self._min_tokens = min_tokens
        self._count = 0  # tokens pushed
        # A token's text depends on its neighbour (a leading space), so the last few go along.
        self._context: list[int] = []
        self._context_len = 0  # characters that those decode to
        self._open: list[int] = []
        self._held = ""
        self._searched = 0  # characters of the held and open text in which no stop can end
        self._released: list[str] = []
        self._taken = 0
        self._stopped = False

    @property
    def text(self) -> str:
        return "".join(self._released)

    def take(self) -> str:
        """What was released since the last call."""
        pieces, self._taken = self._released[self._taken :], len(self._released)
        return "".join(pieces)

    def push(self, token: int) -> bool:
        """Returns whether this token completed a stop string."""
        self._count += 1
        if not self._tokenizer.has_text(token):
            return False
        self._open.append(token)
        text = self._unreleased()
        if self._stops and self._cut_at_stop(text.rstrip(_INCOMPLETE)):
            return True
        if text.endswith(_INCOMPLETE) or self._tokenizer.is_byte(token):
            return False
        self._context, self._open = self._open, []
        self._context_len = len(self._tokenizer.decode(self._context))
        safe = self._start_of_possible_stop(text) if self._stops else len(text)
        self._released.append(text[:safe])
        self._held = text[safe:]
        self._searched = len(self._held)
        return False

    def finish(self, tokens: list[int]) -> None:
        """Release the rest. `tokens` is the whole output; those not yet pushed need no search."""
        if not self._stopped:
            self._open += tokens[self._count :]
            self._released.append(self._unreleased())

    def _unreleased(self) -> str:
        return self._held + self._tokenizer.decode(self._context + self._open)[self._context_len :]

    def _cut_at_stop(self, text: str) -> bool:
        searched, self._searched = self._searched, max(self._searched, len(text))
        if self._count <= self._min_tokens:
            return False
        matches = [
            (start + len(stop), start)
            for stop in self._stops
            if (start := text.find(stop, max(0, searched - len(stop) + 1))) >= 0
        ]
        if matches:
            _, start = min(matches)  # the first to be complete, however the tokens fell
            self._released.append(text[:start])
            self._stopped = True
        return self._stopped

    def _start_of_possible_stop(self, text: str) -> int:
        for start in range(len(text)):
            tail = text[start:]
            after = bisect.bisect_right(self._stops, tail)
            if after < len(self._stops) and self._stops[after].startswith(tail):
                return start
        return len(text)
