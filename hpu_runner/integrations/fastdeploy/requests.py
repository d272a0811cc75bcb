"""One request's options in the runner's terms.

A `request` is FastDeploy's `Request`, or the dict that its API server holds before there is one.
"""

from __future__ import annotations

import dataclasses
from itertools import chain
from numbers import Integral
from typing import Any

from hpu_runner import RequestError, SamplingParams
from hpu_runner.model_runner.sampling_params import seed_of_choice

NEARLY_ZERO = 1e-5  # FastDeploy's threshold for temperature and top_p

# FastDeploy has no field for these, so they reach the worker in `logits_processors_args`.
OWN_OPTIONS = ("logit_bias", "allowed_token_ids", "ignore_eos")
GRAMMAR = "translated_grammar"  # admission's: no client may give it

_SAME_MEANING = (
    *("max_tokens", "min_tokens", "temperature", "top_p", "top_k", "min_p", "seed"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "logprobs", "prompt_logprobs"),
)
_REFUSED = {
    "structural tags": ("structural_tag",),
    "images or video": ("multimodal_data", "multimodal_inputs"),
    "pooling": ("pooling_params",),
    "split prefill and decode": ("disaggregate_info",),
}
_RESCALED = ("temp_scaled_logprobs", "top_p_normalized_logprobs")
# Every field of FastDeploy's SamplingParams.
KNOWN_OPTIONS = {
    *_SAME_MEANING,
    *_RESCALED,
    *("n", "best_of", "reasoning_max_tokens", "logits_processors_args"),
    *("stop_token_ids", "bad_words_token_ids"),
    *("stop", "stop_seqs_len", "bad_words", "guided_decoding"),  # the engine turns them into others
}


def processor_arguments(request: Any) -> dict[str, Any]:
    return request.get("logits_processors_args") or {}


def own_options(request: Any) -> dict[str, Any]:
    return {name: processor_arguments(request).get(name) for name in OWN_OPTIONS}


def refuse_unsupported(request: Any) -> None:
    """Of a request as its client sent it."""
    for feature, options in _REFUSED.items():
        for option in options:
            if request.get(option):
                raise RequestError(f"hpu-runner does not support {feature} ({option})")
    if (request.get("best_of") or 1) > (request.get("n") or 1):
        raise RequestError("hpu-runner does not support best_of")
    for option in _RESCALED:
        if request.get(option) and _logprobs(request) is not None:
            raise RequestError(f"hpu-runner gives raw log-probabilities, not {option}")
    for name in processor_arguments(request):
        if name not in OWN_OPTIONS:
            raise RequestError(f"hpu-runner has no logits processor that takes {name!r}")
    for message in request.get("messages") or ():
        content = message.get("content") if isinstance(message, dict) else None
        for part in content if isinstance(content, list) else ():
            if isinstance(part, dict) and part.get("type") != "text":
                raise RequestError(f"hpu-runner reads only text, not {part.get('type')!r}")


def refuse_unknown(options: Any) -> None:
    """An option of a later version's `SamplingParams` must not pass unheard."""
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        if field.name not in KNOWN_OPTIONS and value not in (field.default, None, [], {}):
            raise RequestError(f"hpu-runner does not know the option {field.name}")


def sampling_params(request: Any, vocab_size: int) -> SamplingParams:
    """Of a request that FastDeploy has tokenized. Raises `RequestError` if it cannot run."""
    options = {name: request.get(name) for name in _SAME_MEANING} | own_options(request)
    options["logprobs"] = _logprobs(request)
    if options["top_k"] == 1 or (options["top_p"] or 1) <= NEARLY_ZERO:
        options.update(temperature=0, top_k=0, top_p=1)
    # FastDeploy makes `n` requests, numbered after an underscore, and gives them all one seed.
    number = (request.get("request_id") or "").rpartition("_")[2]
    if isinstance(options["seed"], int) and number.isdecimal() and (request.get("n") or 1) > 1:
        options["seed"] = seed_of_choice(options["seed"], int(number) % request.get("n"))
    # Those made from stop strings are padded with -1.
    stops = [[t for t in stop if t != -1] for stop in request.get("stop_token_ids") or ()]
    ends, banned = request.get("eos_token_ids") or (), request.get("bad_words_token_ids") or ()
    if options["ignore_eos"]:  # the engine would end the request on one
        banned = [*banned, *ends]
    params = SamplingParams(
        **options,
        stop_token_ids=ends,  # so that min_tokens holds them back
        stop_token_sequences=tuple(tuple(stop) for stop in stops if stop),
        bad_words_token_ids=tuple((token,) for token in banned),
    )
    listed = {
        "the prompt": request.get("prompt_token_ids"),
        "eos_token_ids": params.stop_token_ids,
        "stop_token_ids": chain(*params.stop_token_sequences),
        "bad_words_token_ids": banned,
        "logit_bias": params.logit_bias,
        "allowed_token_ids": params.allowed_token_ids or (),
    }
    for where, tokens in listed.items():
        for token in tokens:
            if not (isinstance(token, Integral) and 0 <= int(token) < vocab_size):
                raise RequestError(
                    f"token {token} in {where} is outside the vocabulary (0 to {vocab_size - 1})"
                )
    return params


def _logprobs(request: Any) -> Any:
    """A chat has a switch and a count, where a completion has only the count."""
    asked = request.get("logprobs")
    if isinstance(asked, bool):
        return (request.get("top_logprobs") or 0) if asked else None
    return asked
