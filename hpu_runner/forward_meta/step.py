"""Everything that one step asks of the device: passes through the model, and their outputs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from hpu_runner.forward_meta.meta import ForwardMeta, Ints
from hpu_runner.forward_meta.sampling import SamplingMeta

FORWARD = "forward"  # the pass that every step has
NO_COPIES: Ints = np.empty((0, 2), np.int32)


@dataclass(slots=True)
class Output:
    """R rows of a pass's result that go through a head together, the real ones first."""

    rows: Ints  # [R] places on the token axis; padding holds 0
    # For "tokens" only. It may be set as late as `Backend.sample`, at the price of an upload.
    sampling: SamplingMeta | None = None
    kind: Literal["tokens", "values"] = "tokens"  # what is read: samples, or the head's own result
    lengths: Ints | None = None  # [R] each row is the mean of this many tokens; padding holds 1
    of_pass: str = FORWARD
    head: str = "compute_logits"  # a method of the model
    feeds: bool = False  # its tokens stay on the device, for the next step's `feed_rows`
    # [real rows] the `feed_rows` that will name them, if not their own. Other places keep theirs.
    feed_places: Ints | None = None
    reads_logits: bool = False  # for "tokens": the head's result is read as well as the samples
    device: Any = field(default=None, repr=False)  # `Backend.upload` may fill it
    result: Any = field(default=None, repr=False)  # once read: `Samples`, or [R, width] float32


@dataclass(slots=True)
class Step:
    """What the device does for one batch: the block copies, then the passes, then the outputs."""

    passes: dict[str, ForwardMeta]  # in order, by the method of the model that runs each
    outputs: list[Output] = field(default_factory=list)  # none while all prompts are mid-way
    # [C, 2] (from, to), C <= max_num_seqs for each cache group. No block is both a source and a
    # target, and no target appears twice.
    block_copies: Ints = field(default_factory=lambda: NO_COPIES)
    chained: bool = False  # a pass is fed by the outputs before it: `Backend.feed` precedes each

    @property
    def meta(self) -> ForwardMeta:
        return self.passes[FORWARD]

    @property
    def adapter_seats(self) -> Ints | None:
        """Those of the forward pass, which alone has projections that adapters update."""
        return self.meta.adapter_seats if FORWARD in self.passes else None
