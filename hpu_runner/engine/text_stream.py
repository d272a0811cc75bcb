"""Tokens in, text out: never half a character, and never a piece of a stop string."""

from __future__ import annotations

import bisect
from collections.abc import Sequence

from hpu_runner.errors import RequestError
from hpu_runner.text.tokenizer import INCOMPLETE, Tokenizer

_SURROGATES = range(0xD800, 0xE000)


class TextStream:
    """The text of one request's output, which continues the tokens `before`.

    It moves through three stages: open (a character is incomplete), held (it may be the start of
    a stop string), and released.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str] = (),
        min_tokens: int = 0,
        before: Sequence[int] = (),
    ) -> None:
        self._tokenizer = tokenizer
        self._decode_next = tokenizer.decoder_after(before)
        self._stand_ins, self._stops = _with_stand_ins(tokenizer, stops)
        self._unseen = dict.fromkeys(map(ord, self._stand_ins.values()))
        self._min_tokens = min_tokens
        self._count = 0  # tokens pushed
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
        new = self._stand_ins.get(token) or self._completed_by(token)
        if not self._stops:
            self._released.append(new)
            return False
        self._held += new
        unfinished = self._tokenizer.decode(self._open).rstrip(INCOMPLETE) if self._open else ""
        if self._cut_at_stop(self._held + unfinished):
            return True
        safe = self._start_of_possible_stop(self._held)
        self._release(self._held[:safe])
        self._held = self._held[safe:]
        self._searched -= safe
        return False

    def finish(self, tokens: list[int]) -> None:
        """Release the rest. `tokens` is the whole output; those not yet pushed need no search."""
        if not self._stopped:
            rest = "".join(map(self._completed_by, tokens[self._count :]))
            self._release(self._held + rest + self._tokenizer.decode(self._open))

    def _completed_by(self, token: int) -> str:
        if not self._tokenizer.has_text(token):
            return ""
        self._open.append(token)
        try:
            text = self._decode_next(token)
        except Exception:  # the library raises nothing more specific
            # Byte fallback decodes a run of bytes as a whole, so a stray one spoils the characters
            # before it, which are already out. Go on from after them.
            self._decode_next = self._tokenizer.decoder_after(self._open)
            text = self._tokenizer.decode(self._open)
        if text is None:
            return ""
        self._open.clear()
        return text

    def _release(self, text: str) -> None:
        self._released.append(text.translate(self._unseen) if self._unseen else text)

    def _cut_at_stop(self, text: str) -> bool:
        searched, self._searched = self._searched, len(text)
        if self._count <= self._min_tokens:
            return False
        matches = [
            (start + len(stop), start)
            for stop in self._stops
            if (start := text.find(stop, max(0, searched - len(stop) + 1))) >= 0
        ]
        if matches:
            _, start = min(matches)  # the first to be complete, however the tokens fell
            self._release(text[:start])
            self._stopped = True
        return self._stopped

    def _start_of_possible_stop(self, text: str) -> int:
        for start in range(len(text)):
            tail = text[start:]
            after = bisect.bisect_right(self._stops, tail)
            if after < len(self._stops) and self._stops[after].startswith(tail):
                return start
        return len(text)


def _with_stand_ins(tokenizer: Tokenizer, stops: Sequence[str]) -> tuple[dict[int, str], list[str]]:
    """A character for each special token that the stops name, and the stops in both spellings.

    Such a token has no text to be found in. While stops are sought it shows as a lone surrogate,
    which no real text holds.
    """
    named = tokenizer.special_tokens_in(stops)
    if len(named) > len(_SURROGATES):
        raise RequestError(f"stop can name {len(_SURROGATES):,} special tokens at most")
    stand_ins = dict(zip(named, map(chr, _SURROGATES), strict=False))
    respelled = list(stops)
    for token in sorted(named, key=lambda token: -len(named[token])):
        respelled = [stop.replace(named[token], stand_ins[token]) for stop in respelled]
    return stand_ins, sorted({*stops, *respelled})
