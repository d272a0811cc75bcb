"""What the device's sampler is told of each row of logits, and what it reports."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple, get_type_hints

import numpy as np

from hpu_runner.forward_meta.meta import Floats, Ints

MAX_LOGPROBS = 64  # the most top log-probabilities that a sampler reports of one token
FAILED = -1  # the "token" of a row that has nothing to sample from


def sampler_alternatives(wanted: int | None, vocab_size: int) -> int:
    """How many of a request's alternatives a sampler reports; -1 if it wants no report at all."""
    return -1 if wanted is None else min(max(wanted, 0), MAX_LOGPROBS, vocab_size)


def bitmask_words(vocab_size: int) -> int:
    """W, the length of a bitmask. It allows token t if bit t % 32 of word t // 32 is 1."""
    return -(-vocab_size // 32)


def bitmask_of(tokens: Sequence[int], vocab_size: int) -> Ints:
    """[W] the bitmask that allows just these tokens."""
    allowed = np.zeros(32 * bitmask_words(vocab_size), np.bool_)
    allowed[list(tokens)] = True
    return np.packbits(allowed, bitorder="little").view(np.int32)


def masked(logits: Floats, bitmask: Ints | None) -> Floats:
    """[R, V] with -inf for the tokens that `bitmask`, [R, W], forbids."""
    if bitmask is None:
        return logits
    allowed = np.unpackbits(bitmask.view(np.uint8), 1, logits.shape[1], "little")
    return np.where(allowed, logits, np.float32(-np.inf))


def stack_bitmasks(by_row: Mapping[int, Ints], rows: int) -> Ints | None:
    """[rows, W], in which the other rows allow every token. None if there are only such."""
    if not by_row:
        return None
    stacked = np.full((rows, len(next(iter(by_row.values())))), -1, np.int32)
    for row, bitmask in by_row.items():
        stacked[row] = bitmask
    return stacked


class Column(NamedTuple):
    """A sampling option with one value for each row, named as in `SamplingParams`."""

    dtype: type[np.float32 | np.int32]
    off: float  # changes nothing; padding rows hold it
    warmup: float  # makes a back end run the option's kernels


@dataclass(slots=True)
class TokenTable:
    """A few (token, value) entries per row. Within a row no token appears twice."""

    starts: Ints  # [R + 1] row r owns entries starts[r] up to starts[r + 1]
    tokens: Ints  # [entries]
    values: Floats  # [entries]


@dataclass(slots=True)
class SamplingMeta:
    """How to pick a token from each of R rows of logits. Padding rows are plain greedy.

    The tokens outside `bitmask` count as if the model had given them -inf, so log-probabilities
    are those among the rest. Then, in order, on a copy of the row:

    1. The tokens outside `allowed` go.
    2. `bias` is added; -inf bans a token.
    3. For each `history` entry, a positive logit is divided by the repetition penalty and a
       negative one multiplied. If its value c (occurrences in the output) is above 0, then
       c * frequency_penalty + presence_penalty is subtracted.
    4. Temperature 0 takes the largest logit, the lowest id among equals, and stops here.
    5. Weights are exp((logit - largest) / temperature). Those below `min_p` go, then those below
       the `top_k`-th largest, then each for which the strictly larger ones already hold `top_p`
       of what remained.
    6. The token is the first, in id order, at which the running sum of weights exceeds `noise`
       times their total.

    A row whose raw logits hold a NaN or +inf, or that has no token left, gives `FAILED`.
    """

    # [R] each. The runner, warmup and `verify` all take their options from this list.
    temperature: Annotated[Floats, Column(np.float32, off=0, warmup=0.5)]
    top_k: Annotated[Ints, Column(np.int32, off=0, warmup=1)]
    top_p: Annotated[Floats, Column(np.float32, off=1, warmup=0.5)]
    min_p: Annotated[Floats, Column(np.float32, off=0, warmup=0.5)]
    repetition_penalty: Annotated[Floats, Column(np.float32, off=1, warmup=2)]
    presence_penalty: Annotated[Floats, Column(np.float32, off=0, warmup=1)]
    frequency_penalty: Annotated[Floats, Column(np.float32, off=0, warmup=1)]

    noise: Floats  # [R] in [0, 1)
    bitmask: Ints | None = None  # [R, W]
    allowed: Ints | None = None  # [R, W] a bitmask too
    bias: TokenTable | None = None
    history: TokenTable | None = None
    forced: Ints | None = None  # [R] report these tokens (a prompt's own) instead of sampling
    num_logprobs: int | None = None  # top log-probabilities per row, at most V; None: not even one

    @classmethod
    def greedy(cls, rows: int) -> SamplingMeta:
        """Every option off."""
        columns: dict[str, Any] = {
            name: np.full(rows, column.off, column.dtype) for name, column in COLUMNS.items()
        }
        return cls(**columns, noise=np.zeros(rows, np.float32))


COLUMNS: dict[str, Column] = {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(SamplingMeta, include_extras=True).items()
    if hasattr(hint, "__metadata__")
}


@dataclass(slots=True)
class Samples:
    """Host arrays, owned by the reader. Log-probabilities come from the raw logits, masked."""

    tokens: Ints  # [R]
    logprobs: Floats | None = None  # [R] of `tokens`
    ranks: Ints | None = None  # [R] 1 + the number of larger logits
    top_tokens: Ints | None = None  # [R, num_logprobs] likeliest first, then lowest id
    top_logprobs: Floats | None = None  # [R, num_logprobs]
    # Not the sampler's: the logits of an output that reads them, and what was picked from those.
    logits: Floats | None = None  # [R, V]
    alternatives: dict[int, dict[int, float]] = field(default_factory=dict)  # by row
