"""The sizes of a step, and the limits that bound them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

# Prompt log-probabilities pass through the head this many rows at a time, or `max_num_seqs`.
_SCORED_ROWS = 64
# The most pairs of a query and a key that one launch scores. It bounds the workspace, and keeps
# a mask far from the 2 ** 31 bytes at which a Gaudi's attention gives NaN.
MOST_PAIRS = 1 << 25
# Decode rows that read a shared prefix in one launch. So few are scored as fast as it is read.
SHARED_QUERIES = 16


@dataclass(frozen=True)
class Limits:
    """The four settings that bound the size of a step."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int

    @property
    def max_blocks_per_seq(self) -> int:
        return -(-self.max_model_len // self.block_size)

    @property
    def max_output_rows(self) -> int:
        """Most rows of logits that exist at once."""
        return max(self.max_num_seqs, min(_SCORED_ROWS, self.max_num_batched_tokens))


class StepShape(NamedTuple):
    """Sizes of the two parts of one pass through the model. An absent part has zeros.

    A shape that a step *needs* counts all the entries of each block list. In a *bucket* that
    number is a strip, the most that one launch reads: a longer list takes several, so no bucket
    has to be as large as every request's whole context together.
    """

    prefill_tokens: int = 0
    prefill_blocks: int = 0
    decode_rows: int = 0
    decode_blocks: int = 0

    @property
    def tokens(self) -> int:
        return self.prefill_tokens + self.decode_rows


class TileShape(NamedTuple):
    """One launch of attention: `segments` of `queries` tokens, each against `strip` blocks."""

    segments: int
    queries: int
    strip: int

    @property
    def tokens(self) -> int:
        return self.segments * self.queries


class Tile(NamedTuple):
    """The launch that attends for a part's tokens from `first` up to `end`.

    Segment s starts at token `first + s * queries`, and its strip lists the blocks of the rows
    that have tokens in it. A tile with no tokens is there to be compiled.
    """

    first: int
    end: int
    shape: TileShape


class Tiling(Protocol):
    """What the input builder asks of the buckets."""

    @property
    def shared(self) -> Sequence[int]:
        """The strips in which decode rows may read a prefix that they share."""

    @property
    def idle_shared(self) -> Sequence[int]:
        """Those of them that a step is to run with no rows, as in warmup."""

    def fit(self, need: StepShape) -> StepShape:
        """The bucket for `need`. A strip holds the whole list, or at least the longest request."""

    def cut(
        self, starts: Sequence[int], counts: Sequence[int], tokens: int, *, causal: bool
    ) -> Sequence[Tile]:
        """Tiles for prefill rows padded to `tokens`. With none, `fit`'s strips serve."""


class Buckets(Tiling, Protocol):
    """Which sizes may reach the device."""

    def fit_outputs(self, rows: int) -> int:
        """The padded count for this many rows of logits, or of pooled states."""

    def warmup_shapes(self) -> Sequence[StepShape]:
        """Buckets that together hold every prefill size, decode size and pair of token counts."""

    def warmup_tiles(self) -> Sequence[TileShape]:
        """Every shape from `cut` that needs warming up."""

    def output_sizes(self) -> Sequence[int]:
        """Every value of `fit_outputs` that needs warming up."""


class ExactSizes:
    """The buckets of a back end that compiles nothing: no padding, and nothing to warm up."""

    shared: Sequence[int] = ()
    idle_shared: Sequence[int] = ()

    def fit(self, need: StepShape) -> StepShape:
        return need

    def cut(
        self, starts: Sequence[int], counts: Sequence[int], tokens: int, *, causal: bool
    ) -> Sequence[Tile]:
        return ()

    def fit_outputs(self, rows: int) -> int:
        return rows

    def warmup_shapes(self) -> Sequence[StepShape]:
        return ()

    def warmup_tiles(self) -> Sequence[TileShape]:
        return ()

    def output_sizes(self) -> Sequence[int]:
        return ()
