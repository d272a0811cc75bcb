"""One request's options in the runner's terms.

A `request` is FastDeploy's `Request`, or the dict that its API server holds before there is one.
"""

from __future__ import annotations

from itertools import chain
from numbers import Integral
from typing import Any

from hpu_runner import RequestError, SamplingParams

NEARLY_ZERO = 1e-5  # FastDeploy's threshold for temperature and top_p

_SAME_MEANING = (
    *("max_tokens", "min_tokens", "temperature", "top_p", "top_k", "min_p", "seed"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
_REFUSED = {
    "structured output": (
        *("guided_json", "guided_json_object", "guided_regex", "guided_choice", "guided_grammar"),
        *("structural_tag", "guided_decoding"),
    ),
    "images or video": ("multimodal_data", "multimodal_inputs", "mm_hashes"),
    "log-probabilities": ("logprobs", "prompt_logprobs"),
    "a limit on reasoning": ("reasoning_max_tokens",),
    "pooling": ("pooling_params",),
    "split prefill and decode": ("disaggregate_info",),
}
# Every field of FastDeploy's SamplingParams.
KNOWN_OPTIONS = {
    *_SAME_MEANING,
    *chain(*_REFUSED.values()),
    *("best_of", "stop_token_ids", "bad_words_token_ids", "logits_processors_args"),
    *("n", "stop", "stop_seqs_len", "bad_words"),  # the engine turns these into the others
    *("temp_scaled_logprobs", "top_p_normalized_logprobs"),  # mean nothing without logprobs
}
# Fields that FastDeploy's server lacks, and the value with which each asks for nothing.
_IDLE_VALUES = {
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "ignore_eos": False,
    "store": False,
}


def adopt_or_refuse(body: dict[str, Any], parsed: Any) -> None:
    """Account for all of an HTTP body. `parsed` is FastDeploy's model of it, less what it lacks."""
    fields = vars(parsed)
    for name, value in body.items():
        if name in fields or value in (None, [], {}, _IDLE_VALUES.get(name)):
            continue
        if name != "logit_bias":
            raise RequestError(f"FastDeploy does not support the field {name!r}")
        arguments = parsed.logits_processors_args or {}
        if "logit_bias" in arguments:
            raise RequestError("give logit_bias or logits_processors_args.logit_bias, not both")
        parsed.logits_processors_args = arguments | {"logit_bias": value}
    if parsed.response_format and parsed.response_format.type != "text":
        raise RequestError("hpu-runner does not support structured output (response_format)")
    refuse_unsupported(fields)
    unbounded = {name: fields.get(name) for name in ("min_p", "repetition_penalty")}
    SamplingParams(**unbounded, logit_bias=_logit_bias(fields))  # raises if one is out of range


def _logit_bias(request: Any) -> Any:
    return (request.get("logits_processors_args") or {}).get("logit_bias") or {}


def refuse_unsupported(request: Any) -> None:
    for feature, options in _REFUSED.items():
        for option in options:
            if request.get(option) is not None and request.get(option) is not False:
                raise RequestError(f"hpu-runner does not support {feature} ({option})")
    if (request.get("best_of") or 1) > (request.get("n") or 1):
        raise RequestError("hpu-runner does not support best_of")
    for name in request.get("logits_processors_args") or ():
        if name != "logit_bias":
            raise RequestError(f"hpu-runner has no logits processor that takes {name!r}")
    for message in request.get("messages") or ():
        content = message.get("content") if isinstance(message, dict) else None
        for part in content if isinstance(content, list) else ():
            if isinstance(part, dict) and part.get("type") != "text":
                raise RequestError(f"hpu-runner reads only text, not {part.get('type')!r}")


def sampling_params(request: Any, vocab_size: int) -> SamplingParams:
    """Of a request that FastDeploy has tokenized. Raises `RequestError` if it cannot run."""
    refuse_unsupported(request)
    options = {name: request.get(name) for name in _SAME_MEANING}
    if options["top_k"] == 1 or (options["top_p"] or 1) <= NEARLY_ZERO:
        options.update(temperature=0, top_k=0, top_p=1)
    # Those made from stop strings are padded with -1.
    stops = [[t for t in stop if t != -1] for stop in request.get("stop_token_ids") or ()]
    banned = request.get("bad_words_token_ids") or ()
    params = SamplingParams(
        **options,
        stop_token_ids=request.get("eos_token_ids"),  # so that min_tokens holds them back
        stop_token_sequences=tuple(tuple(stop) for stop in stops if stop),
        bad_words_token_ids=tuple((token,) for token in banned),
        logit_bias=_logit_bias(request),
    )
    listed = {
        "the prompt": request.get("prompt_token_ids"),
        "eos_token_ids": params.stop_token_ids,
        "stop_token_ids": chain(*params.stop_token_sequences),
        "bad_words_token_ids": banned,
        "logit_bias": params.logit_bias,
    }
    for where, tokens in listed.items():
        for token in tokens:
            if not (isinstance(token, Integral) and 0 <= int(token) < vocab_size):
                raise RequestError(
                    f"token {token} in {where} is outside the vocabulary (0 to {vocab_size - 1})"
                )
    return params
