"""Cuts a long text into overlapping windows, so that each token is scored once."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral

from hpu_runner.errors import RequestError


def checked_sizes(window: int | None, stride: int | None, max_model_len: int) -> tuple[int, int]:
    """The window and the stride, with their defaults: `max_model_len`, and half a window."""
    window = max_model_len if window is None else window
    if not isinstance(window, Integral) or not 2 <= int(window) <= max_model_len:
        raise RequestError(
            f"window should be from 2 to max_model_len ({max_model_len}); got {window!r}"
        )
    stride = window // 2 if stride is None else stride
    if not isinstance(stride, Integral) or not 1 <= int(stride) < window:
        raise RequestError(
            f"stride should be from 1 to {window - 1}, below the window; got {stride!r}"
        )
    return int(window), int(stride)


class Windows:
    """The windows over `tokens`, each `stride` tokens after the last.

    If the text begins with the tokenizer's `start_tokens`, so does every window. As in llama.cpp
    they replace its first tokens, which an earlier window has scored.
    """

    def __init__(
        self, tokens: Sequence[int], size: int, stride: int, start_tokens: list[int]
    ) -> None:
        if len(tokens) < 2:
            raise RequestError(
                f"perplexity needs at least 2 tokens, and the text has {len(tokens)}"
            )
        self._tokens, self._size, self._stride = tokens, size, stride
        first = [token for token in tokens[: len(start_tokens)] if isinstance(token, Integral)]
        self._lead = start_tokens if first == start_tokens else []
        self.count = 1 + len(range(size, len(tokens), stride))
        if self.count > 1 and len(self._lead) > size - stride:
            raise RequestError(
                f"stride should leave room in the window for {len(self._lead)} start tokens"
            )

    def prompt(self, index: int) -> list[int]:
        return [
            *self._lead,
            *self._tokens[index * self._stride + len(self._lead) : self._end(index)],
        ]

    def num_scored(self, index: int) -> int:
        """How many of a window's last tokens are new. Those before them are context."""
        return self._end(index) - (self._end(index - 1) if index else 1)

    def _end(self, index: int) -> int:
        return min(index * self._stride + self._size, len(self._tokens))
