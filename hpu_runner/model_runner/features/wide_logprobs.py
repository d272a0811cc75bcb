"""Log-probabilities that no sampler reports: of given tokens, or of more than `MAX_LOGPROBS`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hpu_runner.forward_meta.sampling import FAILED, MAX_LOGPROBS, Samples
from hpu_runner.model_runner.batch import Request
from hpu_runner.model_runner.checked import CheckedRequest, as_token_ids
from hpu_runner.model_runner.feature import Feature, FeatureSetup
from hpu_runner.model_runner.features.prompt_logprobs import SCORED
from hpu_runner.model_runner.features.sampling import SAMPLED
from hpu_runner.model_runner.prepared import PreparedStep
from hpu_runner.model_runner.results import Results

_Wanted = int | Sequence[int]  # so many of the likeliest tokens, or these


class WideLogprobs(Feature):
    """Reads an output's logits whole, and picks its rows' alternatives on the host.

    It records first, so that the features which file log-probabilities find these in the samples.
    """

    def __init__(self, setup: FeatureSetup) -> None:
        super().__init__(setup)
        self._wanted: dict[str, dict[int, _Wanted]] = {SAMPLED: {}, SCORED: {}}  # by slot

    def check(self, request: Request, checked: CheckedRequest) -> None:
        if tokens := checked.params.logprob_token_ids:
            as_token_ids(tokens, "logprob_token_ids", self.info.vocab_size)

    def join(self, slot: int, request: CheckedRequest) -> bool:
        params = request.params
        self._wanted[SAMPLED][slot] = params.logprob_token_ids or self._wide(params.logprobs)
        self._wanted[SCORED][slot] = self._wide(params.prompt_logprobs)
        return any(by_slot[slot] for by_slot in self._wanted.values())

    def add_sampling(self, prepared: PreparedStep) -> None:
        for use, by_slot in self._wanted.items():
            for output, owners in prepared.outputs.get(use, ()):
                if any(by_slot[slot] for slot in owners.slots.tolist()):
                    output.reads_logits = True
                    prepared.read_before_next = True  # they last only until the next upload

    def record(self, results: Results) -> None:
        for use, by_slot in self._wanted.items():
            for samples, rows, owners in results.of(use):
                for row, slot in zip(rows.tolist(), owners.slots.tolist(), strict=True):
                    if by_slot[slot] and samples.tokens[row] != FAILED:
                        samples.alternatives[row] = _alternatives(samples, row, by_slot[slot])

    def _wide(self, count: int | None) -> int:
        """`count`, or 0 if the sampler reports that many."""
        if count == -1:
            return self.info.vocab_size
        return count if count and count > MAX_LOGPROBS else 0


def _alternatives(samples: Samples, row: int, wanted: _Wanted) -> dict[int, float]:
    assert samples.logits is not None and samples.logprobs is not None
    logits = samples.logits[row]
    if isinstance(wanted, int):
        tokens = np.argsort(-logits, kind="stable")[:wanted]
    else:
        tokens = np.array(wanted)
    # From the sampler's own value, so that the row's token has one log-probability, to the bit.
    values = logits[tokens] - logits[samples.tokens[row]] + samples.logprobs[row]
    return dict(zip(tokens.tolist(), values.tolist(), strict=True))
