"""Requests and batches that have passed their checks, in the runner's own arrays."""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from hpu_runner.errors import RequestError
from hpu_runner.forward_meta.meta import Bools, Indices, Ints
from hpu_runner.model_runner.sampling_params import SamplingParams


@dataclass(slots=True)
class CheckedRequest:
    """A request that can run. It has its own arrays, so the engine may change the originals."""

    request_id: str
    params: SamplingParams
    tokens: Ints  # the prompt, then the output so far
    num_prompt: int
    num_computed: int

    # A feature's `check` may change these.
    needs_new_token: bool = True  # else it is of use even with no room to generate
    pools: bool = False  # it ends with its prompt, and takes no token
    unsplit: int = 0  # leading positions that must run in one step
    source_len: int = 0  # leading positions that are another text, not this one's past
    token_types: Ints | None = None  # [num_prompt]


@dataclass(slots=True)
class Changes:
    """What a batch does to the set of running requests and their blocks, in this order."""

    leaving: set[str] = field(default_factory=set)
    joining: dict[str, CheckedRequest] = field(default_factory=dict)
    # A joining request's too. By table, and as many for each.
    new_blocks: dict[str, list[list[int]]] = field(default_factory=dict)


@dataclass(slots=True)
class CheckedBatch:
    """A batch that can run: its changes, then its rows. n: requests that run."""

    changes: Changes
    block_copies: Ints  # [C, 2]
    req_ids: list[str]  # [n] in the engine's order
    slots: Indices  # [n] -1 for a request that has yet to join
    starts: Ints  # [n] the first position to run
    counts: Ints  # [n] drafts aside
    decoding: Bools  # [n] it runs one generated token
    drafts: dict[str, Ints] = field(default_factory=dict)  # by request id


def as_ints(values: Iterable[int], what: str) -> Ints:
    """An int32 copy. Unlike NumPy, `array` refuses fractions and overflow."""
    try:
        # A tensor of floats would pass its elements off as whole numbers.
        listed = values.tolist() if hasattr(values, "tolist") else list(values)
        return np.frombuffer(array("i", listed), np.int32)
    except (TypeError, OverflowError):
        raise RequestError(f"{what} must be whole numbers below 2**31, in a list") from None


def as_token_ids(values: Iterable[int], what: str, vocab_size: int) -> Ints:
    ids = as_ints(values, what)
    outside = ids[(ids < 0) | (ids >= vocab_size)]
    if len(outside):
        raise RequestError(
            f"token {outside[0]} in {what} is outside the vocabulary (0 to {vocab_size - 1})"
        )
    return ids
