"""Refuse a request that could never run, with the cause."""

from __future__ import annotations

from array import array
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import chain

import numpy as np

from hpu_runner.errors import RequestError
from hpu_runner.forward_meta.meta import Ints
from hpu_runner.forward_meta.shapes import Limits
from hpu_runner.model_runner.batch import Request
from hpu_runner.model_runner.sampling_params import SamplingParams
from hpu_runner.models.info import ModelInfo


@dataclass(slots=True)
class CheckedRequest:
    """A request's lists as arrays of its own, so the engine is free to change the originals."""

    request_id: str
    params: SamplingParams
    tokens: Ints  # the prompt, then the output so far
    token_types: Ints | None
    num_prompt: int
    num_computed: int
    source_len: int
    final_len: int  # the length at which it ends


def as_ints(values: Iterable[int], what: str, request_id: str | None = None) -> Ints:
    """Unlike NumPy, `array` refuses fractions and overflow."""
    try:
        return np.frombuffer(array("i", list(values)), np.int32)
    except (TypeError, OverflowError):
        raise RequestError(f"{what} must be whole numbers below 2**31", request_id) from None


def id_of(request: Request) -> str:
    if not isinstance(request, Request):
        raise RequestError(f"expected a Request, got {type(request).__name__}")
    if not isinstance(request.request_id, Hashable):
        raise RequestError(f"request_id must be a string, not {type(request.request_id).__name__}")
    return request.request_id


@dataclass(frozen=True)
class RequestChecker:
    info: ModelInfo
    limits: Limits
    num_blocks: int

    def check(self, request: Request) -> CheckedRequest:
        request_id = id_of(request)
        try:
            return self._check(request)
        except RequestError as error:
            raise RequestError(error.reason, request_id) from None

    def _check(self, request: Request) -> CheckedRequest:
        params = request.sampling_params
        self._check_params(params)
        prompt = self._token_ids(request.prompt_token_ids, "prompt_token_ids")
        output = self._token_ids(request.output_token_ids, "output_token_ids")
        if not len(prompt):
            raise RequestError("the prompt is empty")
        length = len(prompt) + len(output)
        # Pooling and scoring are of use even with no room for a new token.
        only_reads = self.info.pooling is not None or params.prompt_logprobs is not None
        self._check_length(length, spare=0 if only_reads and not len(output) else 1)

        (computed,) = as_ints([request.num_computed_tokens], "num_computed_tokens").tolist()
        if not 0 <= computed < length:
            raise RequestError(
                f"num_computed_tokens is {computed}, but must leave at least one of its "
                f"{length} tokens to run"
            )
        # The last token is never written to the cache, so it needs no block.
        room = min(self.limits.max_model_len, self.num_blocks * self.limits.block_size + 1)
        return CheckedRequest(
            request_id=request.request_id,
            params=params,
            tokens=np.concatenate([prompt, output]),
            token_types=self._token_types(request, len(prompt)),
            num_prompt=len(prompt),
            num_computed=computed,
            source_len=self._source_len(prompt, len(output), computed),
            final_len=max(min(len(prompt) + params.max_tokens, room), length + 1),
        )

    def _token_ids(self, values: Iterable[int], what: str) -> Ints:
        ids = as_ints(values, what)
        outside = ids[(ids < 0) | (ids >= self.info.vocab_size)]
        if len(outside):
            raise RequestError(
                f"token {outside[0]} in {what} is outside the vocabulary "
                f"(0 to {self.info.vocab_size - 1})"
            )
        return ids

    def _check_length(self, length: int, spare: int) -> None:
        limit, size = self.limits.max_model_len, self.limits.block_size
        if length + spare > limit:
            why = "is too long" if length > limit else "leaves no room for a new token"
            raise RequestError(f"a prompt of {length} tokens {why}: max_model_len is {limit}")
        needed = -(-length // size)
        if needed > self.num_blocks:
            raise RequestError(
                f"a prompt of {length} tokens needs {needed} KV blocks of {size}, and only "
                f"{self.num_blocks} exist: raise num_blocks"
            )

    def _check_params(self, params: SamplingParams) -> None:
        if not isinstance(params, SamplingParams):
            raise RequestError(f"expected SamplingParams, got {type(params).__name__}")
        if params.bad_words:
            raise RequestError(
                "the runner has no tokenizer: give bad_words_token_ids for bad_words"
            )
        if params.num_beams > 1:
            raise RequestError("num_beams needs an Engine, which runs each beam as a request")
        if params.prompt_logprobs is not None and self.info.has_source:
            raise RequestError(f"{self.info.architecture} has no prompt log-probabilities")
        listed = {
            "stop_token_ids": params.stop_token_ids,
            "stop_token_sequences": list(chain(*params.stop_token_sequences)),
            "bad_words_token_ids": list(chain(*params.bad_words_token_ids)),
            "logit_bias": list(params.logit_bias),
            "allowed_token_ids": params.allowed_token_ids,
        }
        for what, ids in listed.items():
            if ids:
                self._token_ids(ids, what)

    def _token_types(self, request: Request, num_prompt: int) -> Ints | None:
        if request.token_type_ids is None:
            return None
        types, known = as_ints(request.token_type_ids, "token_type_ids"), self.info.num_token_types
        if len(types) != num_prompt or types.min() < 0 or types.max() >= max(known, 1):
            raise RequestError(
                f"token_type_ids needs one value from 0 to {max(known - 1, 0)} for each of the "
                f"{num_prompt} prompt tokens"
            )
        return types

    def _source_len(self, prompt: Ints, num_output: int, computed: int) -> int:
        if not self.info.has_source:
            return 0
        budget, start_token = self.limits.max_num_batched_tokens, self.info.decoder_start_token_id
        if len(prompt) > budget:
            raise RequestError(
                f"{self.info.architecture} reads a prompt in one step, and {len(prompt)} tokens "
                f"exceed max_num_batched_tokens ({budget})"
            )
        if 0 < computed < len(prompt):
            raise RequestError(f"{self.info.architecture} cannot reuse part of a prompt")
        if start_token is None:
            if num_output:
                raise RequestError(f"{self.info.architecture} generates no tokens")
            return len(prompt)
        if len(prompt) < 2 or prompt[-1] != start_token:
            raise RequestError(
                f"the prompt must be a source text, then the decoder's start token ({start_token})"
            )
        return len(prompt) - 1
