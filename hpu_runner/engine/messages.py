"""Chat messages as OpenAI's clients send them, put in the form that templates expect.

The rules are vLLM's, and transformers' for the names of an assistant's reasoning.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from hpu_runner.errors import RequestError
from hpu_runner.models.files.json_file import without_nulls

Message = dict[str, Any]

# The types of content part that are text, and the key of each one's text.
_TEXT_KEYS = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    **{name: name for name in ("refusal", "thinking")},
}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_log = logging.getLogger("hpu_runner")


def for_template(messages: Sequence[object], template: str) -> list[Message]:
    """Each content comes back as text, or as a list of `{"type": "text", "text"}`."""
    converted = [_converted(number, message) for number, message in enumerate(messages, 1)]
    knows_developer = '"developer"' in template or "'developer'" in template
    if not knows_developer and any(message["role"] == "developer" for message in converted):
        return _developer_as_system(converted)
    return converted


def _as_data(value: object) -> Any:
    """A client's answer is a pydantic model, and programs append it to the chat as it is."""
    return value.model_dump() if isinstance(value, BaseModel) else value


def _converted(number: int, given: object) -> Message:
    given = _as_data(given)
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise RequestError(f"message {number} should have a role and a content")
    message = without_nulls(dict(given))  # templates ask whether a key is there
    calls = message.pop("tool_calls", None)
    if calls:
        if not isinstance(calls, list | tuple):
            raise RequestError(f"the tool_calls of message {number} should be a list")
        message["tool_calls"] = [_tool_call(number, call) for call in calls]

    may_be_silent = calls or message["role"] in ("assistant", "tool")
    content = message.get("content", "" if may_be_silent else None)
    if isinstance(content, list | tuple):
        content = [_text_part(number, part) for part in content]
    elif not isinstance(content, str):
        raise RequestError(f"the content of message {number} should be text, or a list of parts")
    message["content"] = _joined(content) if message["role"] == "tool" else content

    for key in _REASONING_KEYS:
        if key in message:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message


def _text_part(number: int, part: object) -> dict[str, str]:
    text = part
    if isinstance(part, Mapping):
        kind = str(part.get("type", "text"))
        if kind not in _TEXT_KEYS:
            raise RequestError(f"message {number} has a part of type {kind[:40]!r}; only text runs")
        text = part.get(_TEXT_KEYS[kind])
    if not isinstance(text, str):
        raise RequestError(f"each part of message {number} should have its text")
    return {"type": "text", "text": text}


def _joined(content: str | list[dict[str, str]]) -> str:
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def _tool_call(number: int, call: Any) -> Any:
    """Clients send a call's arguments as JSON text, and templates take an object."""
    call = _as_data(call)
    if not isinstance(call, Mapping) or not isinstance(call.get("function"), Mapping):
        return call
    arguments = call["function"].get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, Mapping):
        _log.warning("message %d: a tool call's arguments are no JSON object; left out", number)
        arguments = {}
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _developer_as_system(messages: list[Message]) -> list[Message]:
    """One system message comes first, with the words of all of either role."""
    leading = [message for message in messages if message["role"] in ("developer", "system")]
    others = [message for message in messages if message["role"] not in ("developer", "system")]
    if len(leading) == 1 and leading[0] is messages[0]:
        return [leading[0] | {"role": "system"}, *others]
    words = filter(None, (_joined(message["content"]) for message in leading))
    return [{"role": "system", "content": "\n\n".join(words)}, *others]
