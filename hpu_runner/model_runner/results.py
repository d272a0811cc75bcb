"""A step's results on their way from the device to the engine's `ModelRunnerOutput`."""

from __future__ import annotations

from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from hpu_runner.forward_meta.meta import Indices
from hpu_runner.forward_meta.sampling import Samples
from hpu_runner.model_runner.batch import FinishReason, ModelRunnerOutput, TokenLogprobs
from hpu_runner.model_runner.drafts import Drafts, verify
from hpu_runner.model_runner.prepared import Owners, PreparedStep
from hpu_runner.model_runner.requests import RequestTable

NOT_FINITE = "the model's output is not finite"


class Read(NamedTuple):
    """What was read of one output, for the requests that are still there."""

    values: Any  # `Samples`, or [R, width] float32: all the output's rows
    rows: Indices  # those to look at
    owners: Owners  # theirs


class Results:
    """What was read of one step, and the `output` that the features make of it."""

    def __init__(self, table: RequestTable, prepared: PreparedStep, number: int) -> None:
        self._table, self._number = table, number
        self.output = ModelRunnerOutput(prepared.req_ids, [])
        # Under overlap, a request may have left or ended since this step was submitted.
        running = prepared.running
        self._stays = np.empty(len(running.slots), np.bool_)
        self._stays[running.places] = table.generation[running.slots] == prepared.generation
        self._all_stay = np.count_nonzero(self._stays) == len(self._stays)
        self._reads = {
            use: [self._read(output.result, owners) for output, owners in outputs]
            for use, outputs in prepared.outputs.items()
        }
        self.drafts: Drafts | None = prepared.drafts
        if self.drafts:
            self._keep_accepted(prepared, self.drafts)

    def of(self, use: str) -> list[Read]:
        return self._reads.get(use, [])

    def end(self, place: int, reason: FinishReason) -> None:
        """`place` is its index in the step's `req_ids`."""
        request_id = self.output.req_ids[place]
        self._table.retire(request_id, self._number)
        self.output.finish_reasons[request_id] = reason

    def drop_last(self, place: int, count: int) -> None:
        """Take back the tokens that accepted drafts gave a request after its end."""
        output, request_id = self.output, self.output.req_ids[place]
        del output.sampled_token_ids[place][-count:]
        if accepted := output.accepted_logprobs.pop(request_id, None):
            output.logprobs[request_id] = accepted[-count]
            if kept := accepted[:-count]:
                output.accepted_logprobs[request_id] = kept

    def fail(self, place: int, why: str) -> None:
        self.end(place, "error")
        self.output.errors[self.output.req_ids[place]] = why
        if self.output.sampled_token_ids:
            self.output.sampled_token_ids[place] = []

    def finish(self) -> ModelRunnerOutput:
        output = self.output
        output.sampled_token_ids = output.sampled_token_ids or [[] for _ in output.req_ids]
        if self.drafts:
            self.drafts.accepted = sum(len(own) - 1 for own in output.sampled_token_ids if own)
        if not self._all_stay:
            output.req_ids = list(compress(output.req_ids, self._stays))
            output.sampled_token_ids = list(compress(output.sampled_token_ids, self._stays))
        return output

    def _keep_accepted(self, prepared: PreparedStep, drafts: Drafts) -> None:
        """The features see no row that follows a rejected draft."""
        if drafts.read:
            drafts.read()
        for use, outputs in prepared.outputs.items():
            if outputs[0].output.feeds:
                [(samples, rows, owners)] = self._reads[use]
                stands = verify(self._table, owners.slots, owners.positions, samples.tokens[rows])
                self._reads[use] = [Read(samples, rows[stands], owners.where(stands))]

    def _read(self, values: Any, owners: Owners) -> Read:
        if self._all_stay:
            return Read(values, np.arange(len(owners.slots)), owners)
        rows = self._stays[owners.places].nonzero()[0]
        return Read(values, rows, owners.where(rows))


def token_logprobs(samples: Samples, row: int, alternatives: int) -> TokenLogprobs:
    assert samples.logprobs is not None and samples.ranks is not None
    top = samples.alternatives.get(row, {})
    if alternatives and not top:
        assert samples.top_tokens is not None and samples.top_logprobs is not None
        tokens, values = samples.top_tokens[row, :alternatives], samples.top_logprobs[row]
        top = dict(zip(tokens.tolist(), values.tolist(), strict=False))
    return TokenLogprobs(
        samples.tokens.item(row), samples.logprobs.item(row), samples.ranks.item(row), top
    )
