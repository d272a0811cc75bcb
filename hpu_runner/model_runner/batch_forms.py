"""The short forms of a batch, a list of requests or None, in which the runner picks the rows."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hpu_runner.errors import RequestError
from hpu_runner.model_runner.batch import ModelForwardBatch, Request
from hpu_runner.model_runner.batch_check import BatchChecker, reach
from hpu_runner.model_runner.checked import Changes, CheckedBatch
from hpu_runner.model_runner.request_check import id_of
from hpu_runner.model_runner.requests import RequestTable

AnyBatch = ModelForwardBatch | Sequence[Request] | None


def check_any_form(checker: BatchChecker, batch: AnyBatch) -> CheckedBatch:
    if isinstance(batch, ModelForwardBatch):
        return checker.check(batch)
    if not isinstance(batch, list | tuple | None):
        raise RequestError(
            "execute_model takes a ModelForwardBatch, a list of Request or None, "
            f"not {type(batch).__name__}"
        )
    changes = _changes(checker, batch or ())
    return checker.check_rows(changes, _advance_all(checker.table, changes))


def _changes(checker: BatchChecker, requests: Sequence[Request]) -> Changes:
    """A request that is running gets more blocks. Any other joins."""
    joining, more_blocks = [], {}
    for request in requests:
        slot = checker.table.slot_of.get(id_of(request))
        if slot is None:
            joining.append(request)
            continue
        table, name = checker.table, request.request_id
        held, blocks = table.blocks_of(slot), checker.block_tables(request.block_tables, name)
        for old, new, first in zip(held, blocks, table.first_columns(slot), strict=True):
            if new[first : len(old)] != old[first:]:
                raise RequestError("its block table may only grow", name)
        more_blocks[name] = [new[len(held[0]) :] for new in blocks]
    return checker.check_changes((), joining, more_blocks)


def _advance_all(table: RequestTable, changes: Changes) -> dict[str, int]:
    """Decoding requests first, then prompts in order of joining, as far as the budget goes."""
    names = [*table.slot_of, *changes.joining]
    _, lengths = table.preview(changes, names)
    ready = (reach(lengths, table.limits) - lengths.computed) * (1 - lengths.ended)
    decoding = (ready == 1) & (lengths.computed >= lengths.prompt)
    budget = table.limits.max_num_batched_tokens
    counts = (decoding & (decoding.cumsum() <= budget)).astype(np.int32)
    budget -= int(counts.sum())
    for row in np.flatnonzero((ready > 0) & ~decoding).tolist():
        count = min(ready[row], budget)
        if lengths.computed[row] + count >= lengths.unsplit[row]:
            counts[row] = count
            budget -= count
    return {name: count for name, count in zip(names, counts.tolist(), strict=True) if count}
