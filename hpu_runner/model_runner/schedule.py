"""Check a batch, in any of its three forms, against the running requests, and change nothing."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from operator import index

import numpy as np

from hpu_runner.errors import RequestError
from hpu_runner.forward_meta.build import Rows, needed_shape
from hpu_runner.forward_meta.meta import Indices, Ints
from hpu_runner.forward_meta.shapes import StepShape
from hpu_runner.forward_meta.step import NO_COPIES
from hpu_runner.model_runner.batch import ModelForwardBatch, Request
from hpu_runner.model_runner.request_checks import CheckedRequest, RequestChecker, as_ints, id_of
from hpu_runner.model_runner.shared_inputs import SharedInputs

AnyBatch = ModelForwardBatch | Sequence[Request] | None
_NO_ROWS, _NOTHING = Rows(), StepShape()
# The concrete types come first, since they are much quicker to test for.
_LIST, _DICT = (tuple, list, Collection), (dict, Mapping)
_BATCH_FIELDS = {
    "finished_request_ids": _LIST,
    "new_requests": _LIST,
    "new_block_ids": _DICT,
    "block_copies": _LIST,
    "num_scheduled_tokens": _DICT,
}


@dataclass(slots=True)
class Schedule:
    """A checked batch: the changes to make, then the rows to run. n: requests that run."""

    leaving: list[str] = field(default_factory=list)
    joining: list[CheckedRequest] = field(default_factory=list)
    new_blocks: list[tuple[int, list[int]]] = field(default_factory=list)  # by slot
    block_copies: Ints = field(default_factory=lambda: NO_COPIES)
    req_ids: list[str] = field(default_factory=list)  # [n] in the engine's order
    source: Rows = _NO_ROWS  # an encoder-decoder model's source texts
    prefill: Rows = _NO_ROWS
    decode: Rows = _NO_ROWS
    order: Indices | None = None  # [n] the index in `req_ids` of each prefill, then decode row
    tokens: int = 0
    need: StepShape = _NOTHING  # of the prefill and decode rows


def _check_fields(batch: ModelForwardBatch) -> None:
    for name, kinds in _BATCH_FIELDS.items():
        value = getattr(batch, name)
        if not isinstance(value, kinds) or isinstance(value, str):
            wanted = "a dict by request id" if kinds is _DICT else "a list"
            raise RequestError(f"{name} must be {wanted}, not {type(value).__name__}")


class BatchChecker:
    """Looks at the shared inputs as they will be once the batch's changes are made."""

    def __init__(self, inputs: SharedInputs, requests: RequestChecker, last_block: int) -> None:
        self._inputs, self._requests, self._last_block = inputs, requests, last_block
        self._limits = inputs.limits
        self._plan = Schedule()
        # Each of these is the shared inputs' own until the batch changes it.
        self._slot_of: dict[str, int] = inputs.slot_of
        self._blocks, self._tokens = inputs.num_blocks, inputs.num_tokens
        self._prompt, self._computed = inputs.num_prompt, inputs.num_computed
        self._ended = inputs.ended

    def check(self, batch: AnyBatch) -> Schedule:
        if isinstance(batch, ModelForwardBatch):
            _check_fields(batch)
            self._change(batch)
            self._run(batch.num_scheduled_tokens)
        else:
            self._change(self._from_list(batch))
            self._run(self._advance_all())
        return self._plan

    def _from_list(self, requests: Sequence[Request] | None) -> ModelForwardBatch:
        if not isinstance(requests, list | tuple | None):
            raise RequestError(
                "execute_model takes a ModelForwardBatch, a list of Request or None, "
                f"not {type(requests).__name__}"
            )
        joining, more_blocks = [], {}
        for request in requests or ():
            slot = self._slot_of.get(id_of(request))
            if slot is None:
                joining.append(request)
                continue
            held = self._inputs.tables.block_tables[slot, : self._blocks[slot]].tolist()
            table = self._checked_blocks(request.block_tables, request.request_id)
            if table[: len(held)] != held:
                raise RequestError("its block table may only grow", request.request_id)
            more_blocks[request.request_id] = table[len(held) :]
        return ModelForwardBatch(new_requests=joining, new_block_ids=more_blocks)

    def _change(self, batch: ModelForwardBatch) -> None:
        if len(batch.finished_request_ids) or batch.new_requests:
            self._leave_and_join(batch.finished_request_ids, batch.new_requests)
        if batch.new_requests or batch.new_block_ids:
            self._blocks = self._blocks.copy()
            for request in batch.new_requests:
                self._blocks[self._slot_of[request.request_id]] = 0
                self._add_blocks(request.request_id, request.block_tables)
            for request_id, blocks in batch.new_block_ids.items():
                self._add_blocks(request_id, blocks)
        if len(batch.block_copies):
            self._copy_blocks(batch.block_copies)

    def _leave_and_join(self, finished: Sequence[str], requests: Sequence[Request]) -> None:
        plan, slot_of = self._plan, dict(self._slot_of)
        if not all(isinstance(name, Hashable) for name in finished):
            raise RequestError("finished_request_ids must hold ids, which are strings")
        plan.leaving = [name for name in dict.fromkeys(finished) if name in slot_of]
        plan.joining = [self._requests.check(request) for request in requests]
        slots = self._inputs.slots_for(len(requests), [slot_of.pop(name) for name in plan.leaving])
        if len(slots) < len(requests):
            raise RequestError(
                f"no slot is free: max_num_seqs is {self._limits.max_num_seqs}",
                plan.joining[len(slots)].request_id,
            )
        self._slot_of, self._ended = slot_of, self._ended.copy()
        self._tokens, self._prompt = self._tokens.copy(), self._prompt.copy()
        self._computed = self._computed.copy()
        for slot, request in zip(slots, plan.joining, strict=True):
            if request.request_id in slot_of:
                raise RequestError("a request with this id is already running", request.request_id)
            slot_of[request.request_id] = slot
            self._tokens[slot], self._prompt[slot] = len(request.tokens), request.num_prompt
            self._computed[slot], self._ended[slot] = request.num_computed, False

    def _checked_blocks(self, blocks: Iterable[int], request_id: str | None = None) -> list[int]:
        try:
            ids = list(map(index, blocks))
        except TypeError:
            raise RequestError("block ids must be whole numbers, in a list", request_id) from None
        for block in ids:
            if not 0 <= block <= self._last_block:
                raise RequestError(
                    f"block {block} does not exist: the cache has blocks 0 to {self._last_block}",
                    request_id,
                )
        return ids

    def _add_blocks(self, request_id: str, blocks: Sequence[int]) -> None:
        slot = self._slot_of.get(request_id)
        if slot is None:
            raise RequestError("it is given blocks, but is not running", request_id)
        ids = self._checked_blocks(blocks, request_id)
        self._blocks[slot] += len(ids)
        self._plan.new_blocks.append((slot, ids))

    def _copy_blocks(self, pairs: Sequence[tuple[int, int]]) -> None:
        paired = all(isinstance(pair, _LIST) and len(pair) == 2 for pair in pairs)
        if not paired or len(pairs) > self._limits.max_num_seqs:
            raise RequestError("block_copies must be at most max_num_seqs pairs (from, to)")
        sources, targets = (self._checked_blocks(side) for side in zip(*pairs, strict=True))
        if len(set(targets) - set(sources)) < len(targets):
            raise RequestError("block_copies names a target twice, or as a source too")
        self._plan.block_copies = np.column_stack([sources, targets]).astype(np.int32)

    def _reach(self, slots: Indices) -> Ints:
        """The position up to which each request has both tokens and blocks."""
        known = np.minimum(self._tokens[slots], self._limits.max_model_len)
        return np.minimum(known, self._blocks[slots] * self._limits.block_size)

    def _advance_all(self) -> dict[str, int]:
        """Decoding requests first, then prompts in order of joining, as far as the budget goes."""
        slots = np.fromiter(self._slot_of.values(), np.intp, len(self._slot_of))
        computed, prompt = self._computed[slots], self._prompt[slots]
        ready = (self._reach(slots) - computed) * ~self._ended[slots]
        decoding = (ready == 1) & (computed >= prompt)
        budget = self._limits.max_num_batched_tokens
        counts = (decoding & (decoding.cumsum() <= budget)).astype(np.int32)
        budget -= int(counts.sum())
        for row in np.flatnonzero((ready > 0) & ~decoding).tolist():
            count = min(ready[row], budget)
            if not self._requests.info.has_source or computed[row] + count >= prompt[row]:
                counts[row] = count
                budget -= count
        return {name: n for name, n in zip(self._slot_of, counts.tolist(), strict=True) if n}

    def _run(self, scheduled: Mapping[str, int]) -> None:
        plan, names = self._plan, list(scheduled)
        try:
            slots = np.fromiter(map(self._slot_of.__getitem__, names), np.intp, len(names))
        except KeyError as unknown:
            raise RequestError("it is scheduled, but is not running", unknown.args[0]) from None
        rows = Rows(slots, self._computed[slots], as_ints(scheduled.values(), "token counts"))
        ended = self._ended[slots]
        if np.count_nonzero(ended):  # an overlapping engine could not have known
            rows, names = rows.where(~ended), list(compress(names, ~ended))

        wrong = (rows.counts < 1) | (rows.counts > self._reach(rows.slots) - rows.starts)
        prompt = self._prompt[rows.slots]
        if self._requests.info.has_source:
            wrong |= rows.starts + rows.counts < prompt
        if np.count_nonzero(wrong):
            row = int(wrong.argmax())
            raise RequestError(self._why_not(*(int(column[row]) for column in rows)), names[row])
        plan.req_ids, plan.tokens = names, sum(rows.counts.tolist())
        if plan.tokens > self._limits.max_num_batched_tokens:
            raise RequestError(
                f"the batch schedules {plan.tokens} tokens, and max_num_batched_tokens is "
                f"{self._limits.max_num_batched_tokens}"
            )
        self._split(rows, prompt)
        plan.need = needed_shape(plan.prefill, plan.decode, self._limits.block_size)

    def _why_not(self, slot: int, start: int, count: int) -> str:
        size, end = self._limits.block_size, start + count
        if count < 1:
            return f"it is scheduled for {count} tokens; leave it out to let it wait"
        if end > self._tokens[slot]:
            return (
                f"it is scheduled for {count} tokens, and has {self._tokens[slot] - start} to run"
            )
        if end > self._limits.max_model_len:
            return f"it has reached max_model_len ({self._limits.max_model_len})"
        if end > self._blocks[slot] * size:
            return f"{end} positions need {-(-end // size)} blocks, and it has {self._blocks[slot]}"
        return f"this model reads its whole prompt ({self._prompt[slot]} tokens) in one step"

    def _split(self, rows: Rows, prompt: Ints) -> None:
        plan = self._plan
        decoding = (rows.counts == 1) & (rows.starts >= prompt)
        if np.count_nonzero(decoding) == len(decoding):
            plan.decode = rows
            return
        plan.prefill, plan.decode = rows.where(~decoding), rows.where(decoding)
        plan.order = np.argsort(decoding, kind="stable")
        if self._requests.info.decoder_start_token_id is not None:
            slots, starts, counts = plan.prefill
            source = (prompt[~decoding] - 1) * (starts == 0)
            plan.source = Rows(slots, starts, source).where(source > 0)
            plan.prefill = Rows(slots, starts + source, counts - source)
