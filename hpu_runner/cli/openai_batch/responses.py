"""A result as a line of OpenAI's batch output."""

from __future__ import annotations

import codecs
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

Spelling = Callable[[int], bytes]  # a token's UTF-8, which may be part of a character
_Scored = tuple[bytes, float]


def failure(line: Line, reason: str) -> dict[str, Any]:
    """OpenAI has the error in the response, and vLLM beside it. Both places are filled."""
    message = line.failure(reason)["error"]
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": None}
    beside = {"code": "invalid_request_error", "message": message}
    return envelope(line, {"error": error}, 400) | {"error": beside}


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
    return envelope(line, completion)


def envelope(line: Line, body: dict[str, Any], status: int = 200) -> dict[str, Any]:
    return line.record(
        {
            "id": _new_id("batch_req_"),
            "custom_id": line.id if line.is_identified else None,
            "response": {"status_code": status, "request_id": _new_id("req_"), "body": body},
            "error": None,
        }
    )


def _chat_choice(result: Result, spelling: Spelling, is_call: bool) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": result.text, "refusal": None}
    reason: str = result.finish_reason
    if is_call:
        with suppress(ValueError):  # one that was cut short stays text
            call = json.loads(result.text or "")
            arguments = json.dumps(call["arguments"], ensure_ascii=False)
            function = {"name": call["name"], "arguments": arguments}
            calls = [{"id": _new_id("call_"), "type": "function", "function": function}]
            message, reason = message | {"content": None, "tool_calls": calls}, "tool_calls"

    def entry(scored: _Scored) -> dict[str, Any]:
        return {"token": _text(scored[0]), "logprob": scored[1], "bytes": list(scored[0])}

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
        # A character's first bytes add nothing to the text, and its last adds all of it.
        decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        lengths = [len(decode(own[0])) for own, _ in positions]
        logprobs = {
            "tokens": [_text(own[0]) for own, _ in positions],
            "token_logprobs": result.logprobs,
            "top_logprobs": [_by_text([*top, own]) for own, top in positions],
            "text_offset": [*itertools.accumulate(lengths, initial=0)][:-1],
        }
    return {"text": result.text, "logprobs": logprobs, "finish_reason": result.finish_reason}


def _positions(result: Result, spelling: Spelling) -> Iterator[tuple[_Scored, list[_Scored]]]:
    """Each new token with its alternatives."""
    for at, logprob in enumerate(result.logprobs or ()):
        top = result.top_logprobs[at].items() if result.top_logprobs else ()
        own = spelling(result.token_ids[at]), logprob
        yield own, [(spelling(token), value) for token, value in top]


def _by_text(entries: list[_Scored]) -> dict[str, float]:
    """Of tokens that are spelled alike, the first stays."""
    found: dict[str, float] = {}
    for spelled, logprob in entries:
        found.setdefault(_text(spelled), logprob)
    return found


def _text(spelled: bytes) -> str:
    return spelled.decode(errors="backslashreplace")


def _new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex
