"""Drafts: guesses at a request's next tokens, which a step runs after its last one and verifies.

Every drafted position is sampled as it would be in a step of its own, and a draft is accepted if
it is the token that was sampled before it. Until then it counts as neither a token nor a computed
position, so a rejected draft leaves nothing to undo.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hpu_runner.errors import RequestError
from hpu_runner.forward_meta.meta import Bools, Indices, Ints
from hpu_runner.forward_meta.sampling import FAILED
from hpu_runner.model_runner.checked import CheckedBatch, as_ints, as_token_ids
from hpu_runner.model_runner.requests import RequestTable

PADDING = -1  # vLLM's: it and the drafts after it are left out
FROM_DRAFT_MODEL = -2  # the runner's draft model picks the token, as the step begins


@dataclass(slots=True)
class Drafts:
    """The drafts that one step verifies. Their tokens stand in the table. n: requests that run."""

    slots: Indices  # [n] in the engine's order
    starts: Ints  # [n] the position of the first
    counts: Ints  # [n]
    to_fill: Bools  # [n] they are the draft model's to pick
    decoding: int  # the requests that run a generated token, with drafts or without
    wanted_on_host: bool  # before the step is sampled

    # Set if the draft model's tokens are still on the device.
    feed_starts: Ints | None = None  # [n] where a request's are in the feed, or -1
    read: Callable[[], None] | None = None  # puts them in the table

    accepted: int = 0  # in all, once the step is read

    @property
    def total(self) -> int:
        return int(self.counts.sum())

    def by_request(self, table: RequestTable, req_ids: Sequence[str]) -> dict[str, list[int]]:
        rows = zip(req_ids, self.slots, self.starts, self.counts.tolist(), strict=True)
        tokens = table.tables.token_ids
        return {name: tokens[slot, at : at + n].tolist() for name, slot, at, n in rows if n}


def check_drafts(
    given: Mapping[str, Sequence[int]],
    scheduled: Mapping[str, int],
    vocab_size: int,
    *,
    has_draft_model: bool,
) -> tuple[dict[str, Ints], dict[str, int]]:
    """The drafts without their padding, and the scheduled counts without the drafts."""
    counts = as_ints(scheduled.values(), "token counts").tolist()
    drafts, known = {}, dict(zip(scheduled, counts, strict=True))
    for name, listed in given.items():
        try:
            tokens = as_ints(listed, "draft_token_ids")
            if not len(tokens):
                continue
            if known.get(name, 0) <= len(tokens):
                raise RequestError(
                    f"it has {len(tokens)} drafts, so num_scheduled_tokens must be more than that"
                )
            known[name] -= len(tokens)
            tokens = tokens[np.logical_and.accumulate(tokens != PADDING)]
            if not (has_draft_model and (tokens == FROM_DRAFT_MODEL).all()):
                as_token_ids(tokens, "draft_token_ids", vocab_size)
        except RequestError as error:
            raise RequestError(error.reason, name) from None
        if len(tokens):
            drafts[name] = tokens
    return drafts, known


def place_drafts(table: RequestTable, batch: CheckedBatch, wanted_on_host: bool) -> Drafts | None:
    """Put as many of the batch's drafts in the table as can run. The rest count as rejected."""
    limits, slots, starts = table.limits, table.slots_of(batch.req_ids), batch.starts + batch.counts
    ends = np.minimum(table.lengths.blocks[slots] * limits.block_size, limits.max_model_len - 1)
    follows_last_token = batch.decoding & (starts == table.lengths.tokens[slots])
    room = min(
        limits.max_output_rows - len(slots),
        limits.max_num_batched_tokens - int(batch.counts.sum()),
    )
    counts, to_fill = np.zeros(len(slots), np.int32), np.zeros(len(slots), np.bool_)
    for row in follows_last_token.nonzero()[0].tolist():
        name, start = batch.req_ids[row], starts.item(row)
        shares = table.holders.last_shared.get(name, -1) >= start // limits.block_size
        if name in batch.drafts and not shares:  # a wrong guess would spoil a shared block
            tokens = batch.drafts[name][: max(min(ends.item(row) - start, room), 0)]
            table.put_drafts(slots.item(row), start, np.maximum(tokens, 0))
            counts[row], to_fill[row] = len(tokens), FROM_DRAFT_MODEL in tokens
            room -= len(tokens)
    decoding = int(batch.decoding.sum())
    return (
        Drafts(slots, starts, counts, to_fill, decoding, wanted_on_host) if counts.any() else None
    )


def verify(table: RequestTable, slots: Indices, positions: Indices, sampled: Ints) -> Bools:
    """Which sampled rows stand, and advance the requests to those. A request's rows are adjacent.

    A row that fails after a draft does not stand: it fails again in the next step, by itself.
    """
    follows = np.concatenate([[False], slots[1:] == slots[:-1]])
    agrees = (table.tables.token_ids[slots, positions] == sampled) & (sampled != FAILED)
    breaks = np.cumsum(follows & (~np.roll(agrees, 1) | (sampled == FAILED)))
    stands: Bools = breaks == np.maximum.accumulate(np.where(follows, 0, breaks))
    last = stands & ~np.roll(stands & follows, -1)
    table.accept_drafts(slots[last], positions[last])
    return stands
