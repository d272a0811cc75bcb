"""The step builder: from a checked batch to the step that the device will run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hpu_runner.forward_meta.buckets.plan import most_decode_rows
from hpu_runner.forward_meta.build import Rows, build_forward_meta, needed_shape
from hpu_runner.forward_meta.meta import ForwardMeta, Ints
from hpu_runner.forward_meta.shapes import StepShape
from hpu_runner.forward_meta.step import FORWARD, Step
from hpu_runner.model_runner.checked import CheckedBatch
from hpu_runner.model_runner.drafts import Drafts
from hpu_runner.model_runner.feature import Feature
from hpu_runner.model_runner.lockstep import Lockstep
from hpu_runner.model_runner.prepared import Owners, PreparedStep
from hpu_runner.model_runner.requests import RequestTable
from hpu_runner.model_runner.shape_guard import ShapeGuard
from hpu_runner.ops.rebuild_padding import last_token_rows

_NO_ROWS = Rows()
_ALL_PADDING = StepShape(decode_rows=1, decode_blocks=1)


@dataclass(frozen=True)
class StepBuilder:
    """Lays out a batch whose changes the table already has. It only reads the table."""

    table: RequestTable
    lockstep: Lockstep

    def build(
        self,
        batch: CheckedBatch,
        features: Sequence[Feature],
        shapes: ShapeGuard,
        unread: PreparedStep | None,
        drafts: Drafts | None = None,
    ) -> PreparedStep | None:
        """None if no rank has anything to run."""
        prepared = self._split(batch, shapes, drafts)
        for feature in features:
            feature.add_passes(prepared)

        tables = self.table.tables
        need = needed_shape(prepared.prefill, prepared.decode, tables.block_size, tables.windows[0])
        prepared.need = need
        if len(batch.block_copies) and not need.tokens:
            need = _ALL_PADDING  # copies travel with a step
        need = self.lockstep.largest(need)
        if not need.tokens:
            return None
        meta = prepared.step.passes[FORWARD] = build_forward_meta(
            tables, prepared.prefill, prepared.decode, shapes.fit(need), shapes,
            causal=shapes.causal,
        )  # fmt: skip
        prepared.new_shape = shapes.met_new_shape()
        if unread:
            meta.feed_rows = self._feed_rows(meta, unread)
        self._find_complete(prepared, meta)
        if drafts and drafts.feed_starts is not None:
            meta.feed_rows = _drafts_from_feed(prepared, drafts.starts, drafts.feed_starts)
        return prepared

    def _split(
        self, batch: CheckedBatch, shapes: ShapeGuard, drafts: Drafts | None
    ) -> PreparedStep:
        slots = self.table.slots_of(batch.req_ids) if batch.changes.joining else batch.slots
        rows, decoding = Rows(slots, batch.starts, batch.counts), batch.decoding
        ends = np.add(rows.starts, rows.counts, dtype=np.intp)
        if drafts:
            rows = rows._replace(counts=rows.counts + drafts.counts)
            if shapes.padded and rows.counts[decoding].sum() > most_decode_rows(self.table.limits):
                decoding = decoding & (drafts.counts == 0)  # the others run as chunks of a prompt
        if np.count_nonzero(decoding) == len(slots):
            prefill, decode, places = _NO_ROWS, rows, np.arange(len(slots))
        else:
            prefill, decode = rows.where(~decoding), rows.where(decoding)
            places = np.argsort(decoding, kind="stable")
            slots, ends = slots[places], ends[places]
        if drafts and shapes.padded:  # a card's decode op takes one query a row
            decode = decode.token_by_token()
        return PreparedStep(
            step=Step({}, block_copies=batch.block_copies),
            shapes=shapes,
            req_ids=batch.req_ids,
            prefill=prefill,
            decode=decode,
            running=Owners(slots, places, ends),
            generation=self.table.generation[slots],
            drafts=drafts,
        )

    def _find_complete(self, prepared: PreparedStep, meta: ForwardMeta) -> None:
        prefill, running = meta.prefill, prepared.running
        rows = len(prefill.slots)
        last_tokens = last_token_rows(
            prefill.token_starts,
            prefill.token_counts,
            prefill.num_tokens,
            len(running.slots) - rows,
        )
        if prepared.drafts:
            drafted = prepared.drafts.counts[running.places]
            last_tokens[:rows] -= drafted[:rows]
            last_tokens[rows:] += drafted[rows:].cumsum() - drafted[rows:]
        complete = running.positions == self.table.lengths.tokens[running.slots]
        if np.count_nonzero(complete) < len(complete):
            running, last_tokens = running.where(complete), last_tokens[complete]
        prepared.complete, prepared.last_tokens = running, last_tokens

    def _feed_rows(self, meta: ForwardMeta, unread: PreparedStep) -> Ints:
        """Each decode row's token is still on the device if the unread step samples it."""
        row_of = np.full(self.table.limits.max_num_seqs, -1, np.int32)
        row_of[unread.complete.slots] = np.arange(len(unread.complete.slots))
        ran = unread.running.slots
        row_of[ran[self.table.generation[ran] != unread.generation]] = -1
        feed = np.full(len(meta.token_ids), -1, np.int32)
        feed[meta.prefill.num_tokens :][: len(meta.decode.slots)] = row_of[meta.decode.slots]
        return feed


def _drafts_from_feed(prepared: PreparedStep, starts: Ints, feed_starts: Ints) -> Ints:
    """The `feed_rows` of a step whose drafts the draft model left on the device."""
    (_, places, positions), tokens = prepared.sampled_rows()
    index = positions - 1 - starts[places]  # among its request's drafts
    fed = (index >= 0) & (feed_starts[places] >= 0)
    feed = np.full(len(prepared.step.meta.token_ids), -1, np.int32)
    feed[tokens[fed]] = (feed_starts[places] + index)[fed]
    return feed
