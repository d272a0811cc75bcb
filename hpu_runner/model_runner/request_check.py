"""The check of one request: refuses one that could never run, with the cause."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from hpu_runner.errors import RequestError
from hpu_runner.forward_meta.shapes import Limits
from hpu_runner.model_runner.batch import Request
from hpu_runner.model_runner.checked import CheckedRequest, as_ints, as_token_ids
from hpu_runner.model_runner.feature import Feature
from hpu_runner.model_runner.retention import Retention
from hpu_runner.model_runner.sampling_params import SamplingParams


def id_of(request: Request) -> str:
    if not isinstance(request, Request):
        raise RequestError(f"expected a Request, got {type(request).__name__}")
    if not isinstance(request.request_id, Hashable):
        raise RequestError(f"request_id must be a string, not {type(request.request_id).__name__}")
    return request.request_id


@dataclass(frozen=True)
class RequestChecker:
    """Checks what all requests have in common, and lets each feature check the rest."""

    vocab_size: int
    limits: Limits
    num_blocks: int
    retention: Retention
    features: Sequence[Feature]

    def check(self, request: Request) -> CheckedRequest:
        request_id = id_of(request)
        try:
            return self._check(request)
        except RequestError as error:
            raise RequestError(error.reason, request_id) from None

    def _check(self, request: Request) -> CheckedRequest:
        params = request.sampling_params
        if not isinstance(params, SamplingParams):
            raise RequestError(f"expected SamplingParams, got {type(params).__name__}")
        prompt = as_token_ids(request.prompt_token_ids, "prompt_token_ids", self.vocab_size)
        output = as_token_ids(request.output_token_ids, "output_token_ids", self.vocab_size)
        if not len(prompt):
            raise RequestError("the prompt is empty")
        tokens = np.concatenate([prompt, output])
        length, limit = len(tokens), self.limits.max_model_len
        self._check_length(length)
        (computed,) = as_ints([request.num_computed_tokens], "num_computed_tokens").tolist()
        if not 0 <= computed < length:
            raise RequestError(
                f"num_computed_tokens is {computed}, but must leave at least one of its "
                f"{length} tokens to run"
            )

        checked = CheckedRequest(request.request_id, params, tokens, len(prompt), computed)
        for feature in self.features:
            feature.check(request, checked)
        if length == limit and (checked.needs_new_token or len(output)):
            raise RequestError(
                f"a prompt of {length} tokens leaves no room for a new token: "
                f"max_model_len is {limit}"
            )
        return checked

    def _check_length(self, length: int) -> None:
        limit, size = self.limits.max_model_len, self.limits.block_size
        if length > limit:
            raise RequestError(f"a prompt of {length} tokens is too long: max_model_len is {limit}")
        needed = self.retention.blocks_for(length)
        if needed > self.num_blocks:
            raise RequestError(
                f"a prompt of {length} tokens needs {needed} KV blocks of {size}, and only "
                f"{self.num_blocks} exist: raise num_blocks"
            )
