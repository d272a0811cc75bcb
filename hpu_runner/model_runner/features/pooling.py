"""Pooling: one vector for a whole prompt, which is an embedding, or the logits of some labels."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from hpu_runner.errors import RequestError
from hpu_runner.forward_meta.meta import Bools, Floats, Ints
from hpu_runner.forward_meta.step import Output
from hpu_runner.model_runner.batch import Request
from hpu_runner.model_runner.checked import CheckedRequest, as_token_ids
from hpu_runner.model_runner.feature import Feature, FeatureSetup
from hpu_runner.model_runner.prepared import Owners, PreparedStep
from hpu_runner.model_runner.results import NOT_FINITE, Results
from hpu_runner.model_runner.sampling_params import PoolingParams, SamplingParams

# What a request reads, each the use of an output.
_POOLED = "pooled"  # one row, or the mean of a prompt that runs in one step
_SUMMED = "summed"  # every row of a causal prompt, for its mean
_ANSWER = "answer"  # a language model's logits after the prompt


class Pooling(Feature):
    """Averages a prompt's states, or picks one of them, and ends the request.

    A causal model's prompt may run in chunks. Its mean is added up on the host, token by token,
    so that no bit depends on where they end.
    """

    def __init__(self, setup: FeatureSetup) -> None:
        super().__init__(setup)
        pooling = self.info.pooling
        self._mode = pooling.mode if pooling else None
        self._states = _SUMMED if self._mode == "mean" and not self.info.has_source else _POOLED
        self._use = np.full(self.table.limits.max_num_seqs, "", object)
        self._answers: dict[int, list[int]] = {}  # by slot
        self._normalizes = np.zeros(self.table.limits.max_num_seqs, np.bool_)
        self._sums: dict[int, Floats | float] = {}

    def check(self, request: Request, checked: CheckedRequest) -> None:
        use, name = self._use_of(checked.params), self.info.architecture
        if not use:
            return
        if len(checked.tokens) > checked.num_prompt:
            raise RequestError(f"{name} generates no tokens")
        if use == _ANSWER:
            if not self.info.is_language_model:
                raise RequestError(f"answer_tokens needs a causal language model, not {name}")
            as_token_ids(_answer_tokens(checked.params), "answer_tokens", self.info.vocab_size)
        elif not self._mode:
            raise RequestError(f"{name} has no pooling")
        if use == _SUMMED and checked.num_computed:
            raise RequestError(f"{name} averages a prompt's states, and cannot reuse part of one")
        checked.needs_new_token, checked.pools = False, True

    def join(self, slot: int, request: CheckedRequest) -> bool:
        self._use[slot] = self._use_of(request.params)
        self._answers[slot], self._sums[slot] = _answer_tokens(request.params), 0.0
        self._normalizes[slot] = getattr(request.params, "normalize", True)
        return request.pools

    def add_outputs(self, prepared: PreparedStep) -> None:
        complete = prepared.complete
        uses = self._use[complete.slots]
        if (chosen := uses == _ANSWER).any():
            output = Output(prepared.last_tokens[chosen], kind="values")
            _add(prepared, _ANSWER, output, complete.where(chosen))
        if self._states == _SUMMED:
            self._add_every_row(prepared)
        elif (chosen := uses == _POOLED).any():
            _add(prepared, _POOLED, self._pooled(prepared, chosen), complete.where(chosen))
        self.table.end_after_this_step(complete.slots[uses != ""])

    def record(self, results: Results) -> None:
        for use in (_POOLED, _SUMMED, _ANSWER):
            for values, rows, owners in results.of(use):
                for row, slot, place, count in zip(rows, *owners, strict=True):
                    if use == _ANSWER:
                        _give(results, place, values[row, self._answers[slot]])
                    elif use == _POOLED:
                        _give(results, place, self._scaled(slot, values[row].copy()))
                    else:
                        total = self._sums[slot] = self._sums[slot] + values[row].astype(float)
                        if count == self.table.lengths.prompt[slot]:
                            mean = (total / count).astype(np.float32)
                            _give(results, place, self._scaled(slot, mean))

    def warmup(self) -> Iterator[tuple[int, SamplingParams]]:
        if self._mode and self.info.job == "generate":
            yield 1, PoolingParams()

    def _use_of(self, params: SamplingParams) -> str:
        if _answer_tokens(params):
            return _ANSWER
        pools = self.info.job != "generate" or isinstance(params, PoolingParams)
        return self._states if pools else ""

    def _pooled(self, prepared: PreparedStep, chosen: Bools) -> Output:
        if not self.info.has_source:
            return _states(prepared.last_tokens[chosen])
        prefill = prepared.step.meta.prefill  # whose prompts are all whole, and all chosen
        return _states(
            prepared.last_tokens if self._mode == "last" else prefill.token_starts,
            prefill.token_counts if self._mode == "mean" else np.ones_like(prefill.token_counts),
        )

    def _add_every_row(self, prepared: PreparedStep) -> None:
        owners = prepared.prefill_owners()
        tokens = np.flatnonzero(self._use[owners.slots] == _SUMMED)
        size = self.table.limits.max_output_rows
        for at in range(0, len(tokens), size):
            some = tokens[at : at + size]
            _add(prepared, _SUMMED, _states(some.astype(np.int32)), owners.where(some))

    def _scaled(self, slot: int, vector: Floats) -> Floats:
        assert self.info.pooling
        scales = self.info.pooling.normalize and self._normalizes[slot]
        return unit_length(vector) if scales else vector


def unit_length(vector: Floats) -> Floats:
    with np.errstate(invalid="ignore"):  # a vector that is not finite stays so
        return vector / max(float(np.linalg.norm(vector)), 1e-12)


def _answer_tokens(params: SamplingParams) -> list[int]:
    return list(params.answer_tokens) if isinstance(params, PoolingParams) else []


def _states(rows: Ints, lengths: Ints | None = None) -> Output:
    return Output(rows, lengths=lengths, kind="values", head="finish_pooled")


def _add(prepared: PreparedStep, use: str, output: Output, owners: Owners) -> None:
    prepared.add_output(use, output, owners)
    prepared.read_before_next = True  # an activation lasts only until the next upload


def _give(results: Results, place: int, vector: Floats) -> None:
    if np.isfinite(vector).all():
        results.output.pooled[results.output.req_ids[place]] = vector
        results.end(place, "stop")
    else:
        results.fail(place, NOT_FINITE)
