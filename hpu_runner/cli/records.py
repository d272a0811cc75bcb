"""A request's outcome as a JSON object: a line of `generate --json`, `--output` and `chat`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hpu_runner.engine.results import Result

_LOGPROBS = (
    *("logprobs", "top_logprobs", "top_tokens"),
    *("prompt_logprobs", "prompt_top_logprobs", "prompt_top_tokens"),
)


def result_fields(result: Result) -> dict[str, Any]:
    if result.choices is not None:
        choices = list(map(result_fields, result.choices))
        return {"choices": choices, "prompt_tokens": result.prompt_tokens}
    return {
        "token_ids": result.token_ids,
        "text": result.text,
        "finish_reason": result.finish_reason,
        **logprob_fields(result),
        "prompt_tokens": result.prompt_tokens,
    }


def logprob_fields(result: Result) -> dict[str, Any]:
    return {key: value for key in _LOGPROBS if (value := getattr(result, key)) is not None}
