"""File a step's results: record the tokens, and apply the stop rules that need no text."""

from __future__ import annotations

from itertools import compress

import numpy as np
from numpy.typing import NDArray

from hpu_runner.forward_meta.meta import Floats
from hpu_runner.forward_meta.step import FAILED, Samples
from hpu_runner.model_runner.batch import FinishReason, ModelRunnerOutput, TokenLogprobs
from hpu_runner.model_runner.prepare import Owners, Prepared
from hpu_runner.model_runner.sampler import Sampler
from hpu_runner.model_runner.shared_inputs import SharedInputs
from hpu_runner.models.info import ModelInfo

_NO_TOKEN = "its logits are not finite, or its options leave no token to pick"
_NOT_FINITE = "the model's output is not finite"


def _logprobs(samples: Samples, row: int, alternatives: int) -> TokenLogprobs:
    assert samples.logprobs is not None and samples.ranks is not None
    top = {}
    if alternatives:
        assert samples.top_tokens is not None and samples.top_logprobs is not None
        tokens, values = samples.top_tokens[row, :alternatives], samples.top_logprobs[row]
        top = dict(zip(tokens.tolist(), values.tolist(), strict=False))
    return TokenLogprobs(
        samples.tokens.item(row), samples.logprobs.item(row), samples.ranks.item(row), top
    )


class PostProcessor:
    def __init__(
        self, inputs: SharedInputs, sampler: Sampler, info: ModelInfo, apply_stop_rules: bool
    ) -> None:
        self._inputs, self._sampler, self._info = inputs, sampler, info
        self._apply_stop_rules = apply_stop_rules
        self._is_eos = np.zeros(info.vocab_size + 1, np.bool_)  # the last entry answers for FAILED
        self._is_eos[[*info.eos_token_ids, FAILED]] = True

    def file(
        self, prepared: Prepared, samples: list[Samples], pooled: Floats | None
    ) -> ModelRunnerOutput:
        names = prepared.req_ids
        out = ModelRunnerOutput(names, [])
        # Under overlap, a request may have left or ended since this step was submitted.
        stays = np.empty(len(names), np.bool_)
        stays[prepared.index] = self._inputs.tenancy[prepared.slots] == prepared.tenancy

        if pooled is None and len(prepared.yielding.slots):
            self._file_tokens(out, prepared.yielding, samples[0], stays)
        else:
            out.sampled_token_ids = [[] for _ in names]
        if pooled is not None:
            self._file_pooled(out, prepared.yielding, pooled, stays)
        scores = samples[len(samples) - len(prepared.scored) :]
        for owners, scored in zip(prepared.scored, scores, strict=True):
            self._file_scores(out, owners, scored, stays)

        if np.count_nonzero(stays) < len(names):
            out.req_ids = list(compress(names, stays))
            out.sampled_token_ids = list(compress(out.sampled_token_ids, stays))
        return out

    def _end(self, out: ModelRunnerOutput, index: int, slot: int, reason: FinishReason) -> None:
        self._inputs.retire(slot, out)
        out.finish_reasons[out.req_ids[index]] = reason

    def _fail(self, out: ModelRunnerOutput, index: int, slot: int, why: str) -> None:
        self._end(out, index, slot, "error")
        out.errors[out.req_ids[index]] = why
        out.sampled_token_ids[index] = []

    def _file_tokens(
        self, out: ModelRunnerOutput, owners: Owners, samples: Samples, stays: NDArray[np.bool_]
    ) -> None:
        inputs, sampler = self._inputs, self._sampler
        rows = stays[owners.index].nonzero()[0]
        slots, index, positions = owners.slots[rows], owners.index[rows], owners.positions[rows]
        tokens = samples.tokens[rows].astype(np.intp)
        inputs.tables.token_ids[slots, positions] = tokens
        column = np.array([FAILED]).repeat(len(stays))
        column[index] = tokens
        out.sampled_token_ids = column[:, None].tolist()
        for silent in (column == FAILED).nonzero()[0].tolist():
            out.sampled_token_ids[silent] = []

        if samples.logprobs is not None:
            alternatives = sampler.logprobs[slots]
            for i in np.flatnonzero((alternatives >= 0) & (tokens != FAILED)).tolist():
                out.logprobs[out.req_ids[index[i]]] = _logprobs(samples, rows[i], alternatives[i])

        # Most rows in most steps need no second look.
        may_end = self._is_eos[tokens] | inputs.ended[slots] | sampler.has_stops[slots]
        for i in may_end.nonzero()[0].tolist():
            slot, token = slots.item(i), tokens.item(i)
            if token == FAILED:
                self._fail(out, index[i], slot, _NO_TOKEN)
            elif self._apply_stop_rules and (
                why := self._reason(slot, token, positions.item(i) + 1)
            ):
                self._end(out, index[i], slot, why)

    def _reason(self, slot: int, token: int, length: int) -> FinishReason | None:
        sampler = self._sampler
        if self._is_eos[token] and not sampler.ignores_eos[slot]:
            return "stop"
        if sampler.rules[slot].stops_after(sampler.output_of(slot, length)):
            return "stop"
        return "length" if length >= self._inputs.final_len[slot] else None

    def _file_scores(
        self, out: ModelRunnerOutput, owners: Owners, samples: Samples, stays: NDArray[np.bool_]
    ) -> None:
        for row in np.flatnonzero(stays[owners.index]).tolist():
            slot, index = owners.slots.item(row), owners.index.item(row)
            if samples.tokens[row] == FAILED:
                self._fail(out, index, slot, _NOT_FINITE)
            else:
                entry = _logprobs(samples, row, self._sampler.prompt_logprobs[slot])
                out.prompt_logprobs.setdefault(out.req_ids[index], []).append(entry)

    def _file_pooled(
        self, out: ModelRunnerOutput, owners: Owners, pooled: Floats, stays: NDArray[np.bool_]
    ) -> None:
        assert self._info.pooling
        for row in np.flatnonzero(stays[owners.index]).tolist():
            slot, index, vector = owners.slots.item(row), owners.index.item(row), pooled[row].copy()
            if not np.isfinite(vector).all():
                self._fail(out, index, slot, _NOT_FINITE)
                continue
            if self._info.pooling.normalize:
                vector /= max(float(np.linalg.norm(vector)), 1e-12)
            out.pooled[out.req_ids[index]] = vector
            self._end(out, index, slot, "stop")
