"""A result as a line of OpenAI's batch output."""

from __future__ import annotations

import itertools
import json
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from hpu_runner.cli.jsonl import Line
from hpu_runner.cli.openai_batch.requests import CHAT, forces_call

if TYPE_CHECKING:
    from hpu_runner.engine.results import Result

Spelling = Callable[[int], str]  # a token's text
_Scored = tuple[str, float]


def failure(line: Line, reason: str) -> dict[str, Any]:
    """OpenAI has the error in the response, and vLLM beside it. Both places are filled."""
    message = line.failure(reason)["error"]
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": None}
    beside = {"code": "invalid_request_error", "message": message}
    return _envelope(line, 400, {"error": error}) | {"error": beside}


def success(line: Line, result: Result, model: str, spelling: Spelling) -> dict[str, Any]:
    is_chat, body = line.fields["url"] == CHAT, line.fields["body"]
    results = result.choices or [result]
    choices = [
        _chat_choice(each, spelling, forces_call(body)) if is_chat else _text_choice(each, spelling)
        for each in results
    ]
    generated = sum(len(each.token_ids) for each in results)
    completion = {
        "id": _new_id("chatcmpl-" if is_chat else "cmpl-"),
        "object": "chat.completion" if is_chat else "text_completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": index, **choice} for index, choice in enumerate(choices)],
        "usage": {
            "prompt_tokens": result.prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": result.prompt_tokens + generated,
        },
    }
    return _envelope(line, 200, completion) | {"error": None}


def _envelope(line: Line, status: int, body: dict[str, Any]) -> dict[str, Any]:
    return {
        "id": _new_id("batch_req_"),
        "custom_id": line.id if line.is_identified else None,
        "response": {"status_code": status, "request_id": _new_id("req_"), "body": body},
    }


def _chat_choice(result: Result, spelling: Spelling, is_call: bool) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": result.text, "refusal": None}
    reason: str = result.finish_reason
    if is_call:
        with suppress(ValueError):  # one that was cut short stays text
            call = json.loads(result.text or "")
            function = {"name": call["name"], "arguments": json.dumps(call["arguments"])}
            calls = [{"id": _new_id("call_"), "type": "function", "function": function}]
            message, reason = message | {"content": None, "tool_calls": calls}, "tool_calls"

    def entry(scored: _Scored) -> dict[str, Any]:
        return {"token": scored[0], "logprob": scored[1], "bytes": list(scored[0].encode())}

    content = [
        entry(own) | {"top_logprobs": list(map(entry, top))}
        for own, top in _positions(result, spelling)
    ]
    logprobs = None if result.logprobs is None else {"content": content, "refusal": None}
    return {"message": message, "logprobs": logprobs, "finish_reason": reason}


def _text_choice(result: Result, spelling: Spelling) -> dict[str, Any]:
    logprobs = None
    if result.logprobs is not None:
        positions = list(_positions(result, spelling))
        tokens = [text for (text, _), _ in positions]
        logprobs = {
            "tokens": tokens,
            "token_logprobs": result.logprobs,
            "top_logprobs": [dict(reversed(top)) for _, top in positions],  # the likelier stays
            "text_offset": [*itertools.accumulate(map(len, tokens), initial=0)][:-1],
        }
    return {"text": result.text, "logprobs": logprobs, "finish_reason": result.finish_reason}


def _positions(result: Result, spelling: Spelling) -> Iterator[tuple[_Scored, list[_Scored]]]:
    """Each new token with its alternatives."""
    for at, logprob in enumerate(result.logprobs or ()):
        top = result.top_logprobs[at].items() if result.top_logprobs else ()
        own = spelling(result.token_ids[at]), logprob
        yield own, [(spelling(token), value) for token, value in top]


def _new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex
