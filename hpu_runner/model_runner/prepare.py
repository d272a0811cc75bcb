"""Apply a checked batch to the shared inputs, and build the step that the device will run."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from hpu_runner.forward_meta.build import Rows, build_forward_meta
from hpu_runner.forward_meta.meta import ForwardMeta, Indices, Ints
from hpu_runner.forward_meta.shapes import StepShape
from hpu_runner.forward_meta.step import OutputRows, PooledRows, Step
from hpu_runner.model_runner.sampler import Sampler
from hpu_runner.model_runner.schedule import Schedule
from hpu_runner.model_runner.shape_guard import ShapeGuard
from hpu_runner.model_runner.shared_inputs import SharedInputs
from hpu_runner.models.info import ModelInfo, Pooling
from hpu_runner.ops.rebuild_padding import last_token_rows


@dataclass(slots=True)
class Owners:
    """Whose each real row of an output is. Enough to file its result, however late that comes."""

    slots: Indices
    index: Indices  # into the schedule's `req_ids`
    positions: Indices  # of the token that the row yields


@dataclass(slots=True)
class Prepared:
    """n: requests that run."""

    step: Step
    need: StepShape  # its sizes before padding
    req_ids: list[str]  # [n]
    slots: Indices  # [n] prefill rows, then decode rows
    index: Indices  # [n] each row's place in `req_ids`
    tenancy: NDArray[np.int64]  # [n]
    yielding: Owners  # the rows that reach the end of their tokens, and so are sampled or pooled
    new_shape: bool
    scored: list[Owners] = field(default_factory=list)  # for the last entries of `step.outputs`


@dataclass
class StepBuilder:
    inputs: SharedInputs
    sampler: Sampler
    shapes: ShapeGuard
    info: ModelInfo
    apply_stop_rules: bool

    def apply_changes(self, plan: Schedule) -> None:
        for request_id in plan.leaving:
            self.inputs.leave(request_id)
        for request in plan.joining:
            self.sampler.join(self.inputs.join(request), request)
        for slot, blocks in plan.new_blocks:
            self.inputs.append_blocks(slot, blocks)

    def build(
        self, plan: Schedule, shape: StepShape, source: StepShape | None, unread: Prepared | None
    ) -> Prepared:
        inputs = self.inputs
        meta = build_forward_meta(inputs.tables, plan.prefill, plan.decode, shape)
        step = Step(meta, block_copies=plan.block_copies)
        if source:
            step.source = build_forward_meta(inputs.tables, plan.source, Rows(), source)
        if unread:
            meta.feed_rows = self._feed_rows(meta, unread)

        if plan.order is None:
            rows, index = plan.decode, np.arange(len(plan.req_ids))
        else:
            rows, index = plan.prefill.followed_by(plan.decode), plan.order
        slots, ends = rows.slots, (rows.starts + rows.counts).astype(np.intp)
        inputs.num_computed[slots] = ends
        last_rows = last_token_rows(
            meta.prefill.token_starts,
            meta.prefill.token_counts,
            shape.prefill_tokens,
            len(plan.decode.slots),
        )
        yielding = Owners(slots, index, ends)
        through = ends == inputs.num_tokens[slots]
        if np.count_nonzero(through) < len(through):
            yielding = Owners(slots[through], index[through], ends[through])
            last_rows = last_rows[through]

        tenancy, new_shape = inputs.tenancy[slots], self.shapes.met_new_shape()
        prepared = Prepared(
            step, plan.need, plan.req_ids, slots, index, tenancy, yielding, new_shape
        )
        if len(last_rows) and self.info.pooling:
            step.pooled = self._pool(meta, self.info.pooling)
            inputs.ended[slots] = True
        elif len(last_rows):
            step.outputs.append(self._sample(yielding, last_rows))
        if plan.order is not None:
            self._score_prompts(prepared)
        return prepared

    def _feed_rows(self, meta: ForwardMeta, unread: Prepared) -> Ints:
        inputs, decode, before = self.inputs, meta.decode, unread.yielding
        row_of = np.full(inputs.limits.max_num_seqs, -1, np.int32)
        row_of[before.slots] = np.arange(len(before.slots))
        row_of[unread.slots[inputs.tenancy[unread.slots] != unread.tenancy]] = -1
        feed = np.full(decode.num_tokens, -1, np.int32)
        feed[: len(decode.batch_ids)] = row_of[decode.batch_ids]
        return feed

    def _padded(self, values: Ints, fill: int = 0) -> Ints:
        spare = self.shapes.fit_outputs(len(values)) - len(values)
        return np.concatenate([values, np.full(spare, fill, np.int32)]) if spare else values

    def _sample(self, owners: Owners, last_rows: Ints) -> OutputRows:
        inputs, slots, lengths = self.inputs, owners.slots, owners.positions
        rows = self._padded(last_rows)
        output = OutputRows(rows, self.sampler.for_sampling(slots, lengths, len(rows)))
        # The token is counted now and filled in when it is read.
        inputs.tables.token_ids[slots, lengths] = 0
        inputs.num_tokens[slots] = longer = lengths + 1
        if self.apply_stop_rules:
            inputs.ended[slots] = longer >= inputs.final_len[slots]
        return output

    def _pool(self, meta: ForwardMeta, pooling: Pooling) -> PooledRows:
        starts, lengths = meta.prefill.token_starts, meta.prefill.token_counts
        if pooling.mode == "last":
            starts = starts + lengths - 1
        if pooling.mode != "mean":
            lengths = np.ones_like(lengths)
        return PooledRows(self._padded(starts), self._padded(lengths, fill=1))

    def _score_prompts(self, prepared: Prepared) -> None:
        """Add outputs of a few rows each, so that a long prompt's logits never exist at once."""
        inputs, meta = self.inputs, prepared.step.meta
        prefill = meta.prefill
        if self.sampler.prompt_logprobs[prefill.batch_ids].max() < 0:
            return
        row = np.repeat(np.arange(len(prefill.batch_ids)), prefill.token_counts)
        slots, following = prepared.slots[row], meta.positions[: len(row)].astype(np.intp) + 1
        wanted = (self.sampler.prompt_logprobs[slots] >= 0) & (following < inputs.num_prompt[slots])
        tokens = np.flatnonzero(wanted).astype(np.int32)
        size = inputs.limits.max_output_rows
        for at in range(0, len(tokens), size):
            some = tokens[at : at + size]
            owners = Owners(slots[some], prepared.index[row[some]], following[some])
            targets = inputs.tables.token_ids[owners.slots, owners.positions]
            rows = self._padded(some)
            scoring = self.sampler.for_scoring(owners.slots, targets, len(rows))
            prepared.step.outputs.append(OutputRows(rows, scoring))
            prepared.scored.append(owners)
