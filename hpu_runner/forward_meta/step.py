"""Everything that one step sends to the device, and what comes back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hpu_runner.forward_meta.meta import Floats, ForwardMeta, Ints

MAX_LOGPROBS = 64  # most top log-probabilities of one token
FAILED = -1  # the "token" of a row that has nothing to sample from
NO_COPIES: Ints = np.empty((0, 2), np.int32)


@dataclass(slots=True)
class TokenTable:
    """A few (token, value) entries per row. Within a row no token appears twice."""

    starts: Ints  # [R + 1] row r owns entries starts[r] up to starts[r + 1]
    tokens: Ints  # [entries]
    values: Floats  # [entries]


@dataclass(slots=True)
class SamplingMeta:
    """How to pick a token from each of R rows of logits. Padding rows are plain greedy.

    In order, on a copy of the row:

    1. A row with `allowed` entries loses every other token.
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

    temperature: Floats  # [R]
    top_k: Ints  # [R] 0 is off
    top_p: Floats  # [R] 1 is off
    min_p: Floats  # [R] 0 is off
    repetition_penalty: Floats  # [R]
    presence_penalty: Floats  # [R]
    frequency_penalty: Floats  # [R]
    noise: Floats  # [R] in [0, 1)
    allowed: TokenTable | None = None  # values unused
    bias: TokenTable | None = None
    history: TokenTable | None = None
    forced: Ints | None = None  # [R] report these tokens (a prompt's own) instead of sampling
    num_logprobs: int | None = None  # top log-probabilities per row, at most V; None: not even one


@dataclass(slots=True)
class Samples:
    """Host arrays, owned by the reader. Log-probabilities come from the raw logits."""

    tokens: Ints  # [R]
    logprobs: Floats | None = None  # [R] of `tokens`
    ranks: Ints | None = None  # [R] 1 + the number of larger logits
    top_tokens: Ints | None = None  # [R, num_logprobs] likeliest first, then lowest id
    top_logprobs: Floats | None = None  # [R, num_logprobs]


@dataclass(slots=True)
class OutputRows:
    """R rows of the token axis that go through the head together, the real ones first."""

    rows: Ints  # [R] padding holds 0
    sampling: SamplingMeta
    device: Any = field(default=None, repr=False)  # `Backend.upload` may fill it


@dataclass(slots=True)
class PooledRows:
    """R runs of the token axis, each averaged into one row, the real ones first."""

    starts: Ints  # [R] padding holds 0
    lengths: Ints  # [R] padding holds 1
    device: Any = field(default=None, repr=False)  # `Backend.upload` may fill it


@dataclass(slots=True)
class Step:
    meta: ForwardMeta
    # The rows to sample, if any, come first; then prompt rows to score. Empty mid-prompt.
    outputs: list[OutputRows] = field(default_factory=list)
    pooled: PooledRows | None = None
    # An encoder-decoder model's source texts: a pass of prefill rows alone, run before `meta`.
    source: ForwardMeta | None = None
    # [C, 2] (from, to), C <= max_num_seqs; copied in every layer before anything else runs.
    # No block is both a source and a target, and no target appears twice.
    block_copies: Ints = field(default_factory=lambda: NO_COPIES)
