"""The host's side of a step: what the features add to it, and which request owns each result."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpu_runner.forward_meta.build import Rows
from hpu_runner.forward_meta.meta import Bools, Indices, Ints
from hpu_runner.forward_meta.shapes import StepShape
from hpu_runner.forward_meta.step import Output, Step
from hpu_runner.model_runner.drafts import Drafts
from hpu_runner.model_runner.shape_guard import ShapeGuard
from hpu_runner.profiling.facts import NONE_JOINED, Joined


class Owners(NamedTuple):
    """The request that each of some rows belongs to. A request may own several."""

    slots: Indices
    places: Indices  # its index in the step's `req_ids`
    positions: Indices  # of the token that follows the row's

    def where(self, chosen: Bools | Indices) -> Owners:
        return Owners(self.slots[chosen], self.places[chosen], self.positions[chosen])


class OwnedOutput(NamedTuple):
    """An output, and the owners of its real rows."""

    output: Output
    owners: Owners


@dataclass(slots=True)
class PreparedStep:
    """A `Step`, and what the host must remember of it until it is read. n: requests that run."""

    step: Step
    shapes: ShapeGuard
    req_ids: list[str]  # [n] in the engine's order
    prefill: Rows
    decode: Rows
    running: Owners  # [n] the prefill rows, then the decode rows; their drafts aside
    generation: NDArray[np.int64]  # [n] of `running.slots`
    drafts: Drafts | None = None

    # Known once the forward pass is laid out.
    need: StepShape = field(init=False)  # its sizes before padding
    complete: Owners = field(init=False)  # the rows that reach the end of their request's tokens
    last_tokens: Ints = field(init=False)  # where on the token axis each of those ends
    new_shape: bool = False
    joined: Joined = NONE_JOINED  # for the profiler

    outputs: dict[str, list[OwnedOutput]] = field(default_factory=dict)  # by their use
    read_before_next: bool = False  # the next step cannot be prepared without this one's results

    def prefill_owners(self) -> Owners:
        """The owner of each token of the prefill part."""
        slots, positions, _ = self.prefill.token_by_token()
        places = np.repeat(self.running.places[: len(self.prefill.counts)], self.prefill.counts)
        return Owners(slots, places, positions.astype(np.intp) + 1)

    def sampled_rows(self) -> tuple[Owners, Ints]:
        """Each complete row's last token and then its drafts, and where on the token axis."""
        if self.drafts is None:
            return self.complete, self.last_tokens
        counts = self.drafts.counts[self.complete.places] + 1
        rows, offsets, _ = Rows(np.arange(len(counts)), counts * 0, counts).token_by_token()
        slots, places, positions = self.complete.where(rows)
        return Owners(slots, places, positions + offsets), self.last_tokens[rows] + offsets

    def add_output(self, use: str, output: Output, owners: Owners) -> None:
        """Pad `output` to a bucket, and have it computed. `Results.of(use)` will give it back."""
        if spare := self.shapes.fit_outputs(len(output.rows)) - len(output.rows):
            output.rows = np.concatenate([output.rows, np.zeros(spare, np.int32)])
            if output.lengths is not None:
                output.lengths = np.concatenate([output.lengths, np.ones(spare, np.int32)])
        self.step.outputs.append(output)
        self.outputs.setdefault(use, []).append(OwnedOutput(output, owners))
