"""Cuts a long text into overlapping windows, so that each token is scored once."""

from __future__ import annotations

from numbers import Integral
from typing import NamedTuple

from hpu_runner.errors import RequestError


class Window(NamedTuple):
    start: int
    end: int
    scored: int  # its last tokens; those before are context that an earlier window scored


def sliding_windows(num_tokens: int, size: int, stride: int | None) -> list[Window]:
    """Each window starts `stride` tokens after the last; by default, half its size."""
    stride = size // 2 if stride is None else stride
    if not isinstance(stride, Integral) or not 1 <= int(stride) < size:
        raise RequestError(
            f"stride should be from 1 to {size - 1}, below the window; got {stride!r}"
        )
    if num_tokens < 2:
        raise RequestError(f"perplexity needs at least 2 tokens, and the text has {num_tokens}")
    windows, start, done = [], 0, 1
    while done < num_tokens:
        end = min(start + size, num_tokens)
        windows.append(Window(start, end, end - done))
        start, done = start + stride, end
    return windows
