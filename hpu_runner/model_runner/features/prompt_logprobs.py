"""Prompt log-probabilities: every prompt token is an output row, with its successor forced."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from hpu_runner.errors import RequestError
from hpu_runner.forward_meta.sampling import FAILED, SamplingMeta
from hpu_runner.forward_meta.step import Output
from hpu_runner.model_runner.batch import Request
from hpu_runner.model_runner.checked import CheckedRequest
from hpu_runner.model_runner.feature import Feature, Setting
from hpu_runner.model_runner.prepared import PreparedStep
from hpu_runner.model_runner.results import NOT_FINITE, Results, token_logprobs
from hpu_runner.model_runner.sampling_params import SamplingParams

_SCORED = "scored"


class PromptLogprobs(Feature):
    """Scores prompts a few rows at a time, so that a long one's logits never exist at once."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._alternatives = np.full(self.table.limits.max_num_seqs, -1, np.int32)  # -1 is off

    def check(self, request: Request, checked: CheckedRequest) -> None:
        if checked.params.prompt_logprobs is None:
            return
        if not self.info.is_language_model:
            raise RequestError(f"{self.info.architecture} has no prompt log-probabilities")
        checked.needs_new_token = False

    def join(self, slot: int, request: CheckedRequest) -> bool:
        wanted = request.params.prompt_logprobs
        self._alternatives[slot] = -1 if wanted is None else min(wanted, self.info.vocab_size)
        return wanted is not None

    def add_outputs(self, prepared: PreparedStep) -> None:
        if not len(prepared.prefill.counts):
            return
        owners = prepared.prefill_owners()
        slots = owners.slots
        in_prompt = owners.positions < self.table.lengths.prompt[slots]
        tokens = np.flatnonzero(in_prompt & (self._alternatives[slots] >= 0))
        size = self.table.limits.max_output_rows
        for at in range(0, len(tokens), size):
            some = tokens[at : at + size]
            prepared.add_output(_SCORED, Output(some.astype(np.int32)), owners.where(some))

    def add_sampling(self, prepared: PreparedStep) -> None:
        for output, (slots, _, positions) in prepared.outputs.get(_SCORED, ()):
            targets = self.table.tables.token_ids[slots, positions]
            output.sampling = sampling = SamplingMeta.greedy(len(output.rows))
            sampling.forced = np.pad(targets, (0, len(output.rows) - len(targets)))
            sampling.num_logprobs = int(self._alternatives[slots].max())

    def record(self, results: Results) -> None:
        output = results.output
        for samples, rows, (slots, places, _) in results.of(_SCORED):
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
