"""Drafts by a draft model, which samples each position with the request's own noise.

An output proposes only how many. The step that verifies them begins by drafting them, and the
device feeds them to the model, so the host waits no more often than without drafts.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from hpu_runner.forward_meta.buckets.plan import most_decode_rows
from hpu_runner.forward_meta.build import Rows
from hpu_runner.forward_meta.meta import Indices, Ints
from hpu_runner.model_runner.checked import CheckedRequest
from hpu_runner.model_runner.draft_model import DraftModel, DraftPass
from hpu_runner.model_runner.drafts import FROM_DRAFT_MODEL, Drafts
from hpu_runner.model_runner.feature import FeatureSetup
from hpu_runner.model_runner.features.sampling import Sampling
from hpu_runner.model_runner.features.speculation.lengths import DraftCosts
from hpu_runner.model_runner.features.speculation.proposer import Proposer
from hpu_runner.model_runner.results import Results

# A request starts as if this many drafts had been accepted at the usual rate.
_USUAL_RATE, _FIRST_TRIALS = 0.7, 3.0
_KEPT = 0.96  # of the earlier trials' weight, at each new one
_IDLE_TRIALS = 0.01  # at the usual rate, for a step without drafts: so they are tried again
_CATCH_UP_SHARE = 0.25  # of the time that a request has left, which catching up may take
_RETRY_SHARE = 0.02  # of all time, which may go to long catch-ups that gain nothing
_NO_ROWS = Rows()


class ModelDrafts(Proposer):
    """Runs the draft model only for requests that draft, and has it catch up on what it missed."""

    fills_drafts = True

    def __init__(
        self,
        setup: FeatureSetup,
        most: int,
        costs: DraftCosts,
        model: DraftModel,
        sampling: Sampling,
    ) -> None:
        super().__init__(setup, most, costs)
        self._model, self._sampling = model, sampling
        self._tables = tables = model.view(self.table.tables)
        slots = self.table.limits.max_num_seqs
        self._computed = np.zeros(slots, np.int32)  # positions in the draft model's cache
        self._final_len = np.zeros(slots, np.int32)
        self._hits, self._trials = np.zeros(slots), np.ones(slots)
        # By cache slot, 1 + the token that the draft model ran there: its own prefix cache.
        self._cached = np.zeros((tables.pad_block + 1) * tables.block_size, np.int32)
        # The time of past catch-ups that drafts have yet to win back. Until then, long ones wait.
        self._debt = 0.0

    def join(self, slot: int, request: CheckedRequest) -> bool:
        longest = self.table.limits.max_model_len
        self._final_len[slot] = min(request.num_prompt + request.params.max_tokens, longest)
        self._hits[slot], self._trials[slot] = _USUAL_RATE * _FIRST_TRIALS, _FIRST_TRIALS
        self._computed[slot] = 0
        self._repay(
            _RETRY_SHARE * (request.num_prompt - request.num_computed) / self.costs.ridge_rows
        )
        self._skip_cached(slot, request.num_computed)
        return super().join(slot, request)

    def fill_drafts(self, drafts: Drafts) -> None:
        rows = drafts.to_fill
        slots, starts, counts = drafts.slots[rows], drafts.starts[rows], drafts.counts[rows]
        places = counts.cumsum(dtype=np.int32) - counts  # of their first drafts, in the feed
        passes = list(self._catch_up(slots, starts))
        for index in range(counts.max()):
            going = counts > index
            passes.append(self._pass(slots[going], starts[going], places[going], index))
        self._computed[slots] = starts + counts - 1
        read = partial(self._read, self._model.run(passes), slots, starts, counts)
        if drafts.wanted_on_host or self._sampling.reads_output(slots):
            read(least=0)
        else:
            drafts.feed_starts, drafts.read = np.full_like(drafts.counts, -1), read
            drafts.feed_starts[rows] = places

    def record(self, results: Results) -> None:
        if drafts := results.drafts:
            rows = drafts.to_fill
            slots, counts = drafts.slots[rows], drafts.counts[rows]
            computed = self.table.lengths.computed[slots]
            self._computed[slots] = np.minimum(self._computed[slots], computed)
            accepted = computed - drafts.starts[rows]
            self._learn(slots, accepted, np.minimum(accepted + 1, counts))
            self._repay(self.costs.saved(drafts.decoding, counts, int(accepted.sum())))
        super().record(results)

    def propose(
        self, slots: Indices, lengths: Indices, room: int
    ) -> Iterator[tuple[int, list[int]]]:
        costs, rows = self.costs, len(slots)
        self._repay(_RETRY_SHARE * costs.step(rows))
        catching_up = costs.catch_up(np.maximum(lengths - self._computed[slots] - 2, 0))
        time_left = (self._final_len[slots] - lengths) * costs.step(rows) / rows
        in_reach = catching_up < _CATCH_UP_SHARE * time_left
        if self._debt:
            in_reach &= catching_up < 1
        rates = self._hits[slots] / self._trials[slots] * in_reach
        counts = costs.best_lengths(rates[:, None] ** np.arange(1, self.most + 1), rows, room)
        self._learn(slots[counts == 0], _USUAL_RATE * _IDLE_TRIALS, _IDLE_TRIALS)
        for index in counts.nonzero()[0].tolist():
            yield index, [FROM_DRAFT_MODEL] * counts[index]

    def _repay(self, time: float) -> None:
        self._debt = max(self._debt - max(time, 0), 0)

    def _learn(self, slots: Indices, hits: Ints | float, trials: Ints | float) -> None:
        kept = _KEPT**trials
        self._hits[slots] = self._hits[slots] * kept + hits
        self._trials[slots] = self._trials[slots] * kept + trials

    def _catch_up(self, slots: Indices, starts: Ints) -> Iterator[DraftPass]:
        """Prefill all that the first drafting pass, of one or two tokens a request, cannot run."""
        limits = self.table.limits
        crowded = self._model.shapes.padded and 2 * len(slots) > most_decode_rows(limits)
        for slot, start in zip(slots.tolist(), starts.tolist(), strict=True):
            lag = start - self._computed.item(slot)
            if lag > 2:
                self._skip_cached(slot, start - 1)  # another request may have run them by now
            computed = self._computed.item(slot)
            noted = max(computed - self.most, 0)  # the last step's drafts were not known then
            tokens = self._tables.token_ids[slot, noted:start]
            self._cached[self._cache_slots(slot, noted, start)] = tokens + 1
            if lag > 2 or crowded:
                if (time := self.costs.catch_up(start - 1 - computed)) >= 1:
                    self._debt += time
                for first in range(computed, start - 1, limits.max_num_batched_tokens):
                    count = min(limits.max_num_batched_tokens, start - 1 - first)
                    chunk = Rows(np.array([slot]), *np.array([[first], [count]], np.int32))
                    yield DraftPass(self._model.lay_out(self._tables, chunk, _NO_ROWS))
                self._computed[slot] = start - 1

    def _pass(self, slots: Indices, starts: Ints, places: Ints, index: int) -> DraftPass:
        """The pass that picks each request's draft of this index."""
        model, ends = self._model, starts + index
        firsts = ends - 1 if index else self._computed[slots]
        rows = Rows(slots, firsts, ends - firsts)
        laid = rows.token_by_token() if model.shapes.padded else rows
        meta = model.lay_out(self._tables, _NO_ROWS, laid)
        if index:
            meta.token_ids[:] = 0
            meta.feed_rows = np.full_like(meta.token_ids, -1)
            meta.feed_rows[: len(slots)] = places + index - 1
        size = model.shapes.fit_outputs(len(slots))
        sampling = self._sampling.draws(slots, ends.astype(np.intp), size)
        return DraftPass(meta, model.output(rows.counts.cumsum() - 1, places + index, sampling))

    def _read(
        self, handles: list[Any], slots: Indices, starts: Ints, counts: Ints, least: int = -1
    ) -> None:
        """Put the drafts in the table. One that failed becomes `least`: -1 is never accepted."""
        tokens = np.zeros((len(slots), len(handles)), np.int32)
        for index, handle in enumerate(handles):
            going = (counts > index).nonzero()[0]
            tokens[going, index] = self._model.backend.read_samples(handle).tokens[: len(going)]
        for slot, start, count, own in zip(slots, starts, counts, tokens.clip(least), strict=True):
            self.table.put_drafts(slot, start, own[:count])

    def _skip_cached(self, slot: int, end: int) -> None:
        """Count as computed what the draft model has run in the request's blocks, up to `end`."""
        first = self._computed.item(slot)
        end = min(end, self.table.lengths.blocks.item(slot) * self._tables.block_size)
        tokens = self._tables.token_ids[slot, first:end]
        same = self._cached[self._cache_slots(slot, first, end)] == tokens + 1
        self._computed[slot] += np.count_nonzero(np.logical_and.accumulate(same))

    def _cache_slots(self, slot: int, first: int, end: int) -> Indices:
        size = self._tables.block_size
        columns, offsets = np.divmod(np.arange(first, end), size)
        cache_slots: Indices = self._tables.block_tables[0, slot, columns] * size + offsets
        return cache_slots
