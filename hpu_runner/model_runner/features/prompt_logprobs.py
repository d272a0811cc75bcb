"""Prompt log-probabilities: every prompt token is an output row, with its successor forced."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from hpu_runner.errors import RequestError
from hpu_runner.forward_meta.sampling import FAILED, SamplingMeta, sampler_alternatives
from hpu_runner.forward_meta.step import Output
from hpu_runner.model_runner.batch import Request
from hpu_runner.model_runner.checked import CheckedRequest, as_token_ids
from hpu_runner.model_runner.feature import Feature, FeatureSetup
from hpu_runner.model_runner.prepared import PreparedStep
from hpu_runner.model_runner.results import NOT_FINITE, Results, token_logprobs
from hpu_runner.model_runner.sampling_params import SamplingParams, ScoringParams

SCORED = "scored"  # the use of this feature's outputs


class PromptLogprobs(Feature):
    """Scores prompts a few rows at a time, so that a long one's logits never exist at once."""

    def __init__(self, setup: FeatureSetup) -> None:
        super().__init__(setup)
        self._alternatives = np.full(self.table.limits.max_num_seqs, -1, np.int32)  # -1 is off
        self._first = np.zeros_like(self._alternatives)  # the first position that is scored
        self._last_token = np.zeros_like(self._alternatives)  # scored after the prompt, unless -1

    def check(self, request: Request, checked: CheckedRequest) -> None:
        if checked.params.prompt_logprobs is None:
            return
        if not self.info.is_language_model:
            raise RequestError(f"{self.info.architecture} has no prompt log-probabilities")
        if isinstance(checked.params, ScoringParams):
            as_token_ids([checked.params.last_token], "the continuation", self.info.vocab_size)
        checked.needs_new_token = False

    def join(self, slot: int, request: CheckedRequest) -> bool:
        params, wanted = request.params, request.params.prompt_logprobs
        self._first[slot], self._last_token[slot] = (
            (params.first_scored, params.last_token)
            if isinstance(params, ScoringParams)
            else (0, -1)
        )
        self._alternatives[slot] = sampler_alternatives(wanted, self.info.vocab_size)
        return wanted is not None

    def add_outputs(self, prepared: PreparedStep) -> None:
        if not len(prepared.prefill.counts):
            return
        owners = prepared.prefill_owners()
        slots = owners.slots
        end = self.table.lengths.prompt[slots] + (self._last_token[slots] >= 0)
        wanted = (self._first[slots] <= owners.positions) & (owners.positions < end)
        tokens = np.flatnonzero(wanted & (self._alternatives[slots] >= 0))
        size = self.table.limits.max_output_rows
        for at in range(0, len(tokens), size):
            some = tokens[at : at + size]
            prepared.add_output(SCORED, Output(some.astype(np.int32)), owners.where(some))
        # Not in `add_sampling`: that may come late, and each output would then take an upload.
        for output, (slots, _, positions) in prepared.outputs.get(SCORED, ()):
            in_prompt = positions < self.table.lengths.prompt[slots]
            known = self.table.tables.token_ids[slots, positions * in_prompt]
            targets = np.where(in_prompt, known, self._last_token[slots])
            output.sampling = sampling = SamplingMeta.greedy(len(output.rows))
            sampling.forced = np.pad(targets, (0, len(output.rows) - len(targets)))
            sampling.num_logprobs = int(self._alternatives[slots].max())

    def record(self, results: Results) -> None:
        output = results.output
        for samples, rows, (slots, places, _) in results.of(SCORED):
            for row, slot, place in zip(
                rows.tolist(), slots.tolist(), places.tolist(), strict=True
            ):
                if samples.tokens[row] == FAILED:
                    results.fail(place, NOT_FINITE)
                else:
                    entry = token_logprobs(samples, row, self._alternatives[slot])
                    output.prompt_logprobs.setdefault(output.req_ids[place], []).append(entry)

    def warmup(self) -> Iterator[tuple[int, SamplingParams]]:
        yield 2, SamplingParams(prompt_logprobs=1)
