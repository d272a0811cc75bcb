"""The body of a line in OpenAI's batch format, as the keys of one of our request lines."""

from __future__ import annotations

import reprlib
from collections.abc import Collection, Sequence
from typing import Any

from hpu_runner.errors import RequestError
from hpu_runner.model_runner.sampling_params import SamplingParams
from hpu_runner.validation import unknown_key

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
_COMMANDS = {CHAT: "generate", COMPLETIONS: "generate", EMBEDDINGS: "embed"}
_DEFAULT_MAX_TOKENS = {CHAT: 2**24, COMPLETIONS: 16}  # a chat goes on to `max_model_len`
_CHANGE_NO_OUTPUT = (
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "stream_options", "parallel_tool_calls"),
    "verbosity",
)
_ONLY_AS = {"stream": False, "echo": False, "best_of": 1, "suffix": "", "modalities": ["text"]}
_KEYS = ("prompt", "messages", *SamplingParams.model_fields)
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}


def body_of(line: dict[str, Any], urls: Sequence[str]) -> dict[str, Any]:
    """The body without its nulls, if the line is for one of these."""
    url, body = line.get("url"), line.get("body")
    if url not in urls and isinstance(url, str) and url in _COMMANDS:
        raise RequestError(f"lines for {url} run under `hpu-runner {_COMMANDS[url]}`")
    if line.get("method", "POST") != "POST" or url not in urls:
        raise RequestError(f"a batch line should POST to {' or '.join(urls)}")
    if not isinstance(body, dict):
        raise RequestError("body should be an object")
    return {key: value for key, value in body.items() if value is not None}


def request_fields(
    line: dict[str, Any], flags: SamplingParams, loras: Collection[str]
) -> dict[str, Any]:
    """OpenAI's defaults hold for what neither the body nor a flag sets."""
    body, url = body_of(line, (CHAT, COMPLETIONS)), line["url"]
    fields = {key: value for key, value in body.items() if key not in _CHANGE_NO_OUTPUT}
    for key, plain in _ONLY_AS.items():
        if fields.pop(key, plain) != plain:
            raise RequestError(f"{key} is not implemented")
    if isinstance(body.get("model"), str) and body["model"] in loras:
        fields["lora"] = body["model"]
    if "max_completion_tokens" in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    if fields.get("top_p") == 0:  # OpenAI takes it for the likeliest token alone
        fields |= {"top_p": 1, "top_k": 1}
    try:
        _translate_format(fields)
        (_translate_chat if url == CHAT else _translate_completion)(fields)
    except (LookupError, TypeError, AttributeError):
        raise RequestError("response_format, tools or tool_choice is malformed") from None
    if unknown := [key for key in fields if key not in (*_KEYS, "prompt_token_ids")]:
        raise RequestError(f"body: {unknown_key(unknown[0], _KEYS)}")
    defaults = {"temperature": 1, "max_tokens": _DEFAULT_MAX_TOKENS[url]}
    return {k: v for k, v in defaults.items() if k not in flags.model_fields_set} | fields


def forces_call(body: dict[str, Any]) -> bool:
    """Whether the output is one call of a tool, as `{"name", "arguments"}`."""
    return body.get("tool_choice") not in (None, "auto", "none")


def _translate_format(fields: dict[str, Any]) -> None:
    wanted = fields.pop("response_format", {"type": "text"})
    if wanted["type"] == "json_schema":
        fields["json_schema"] = wanted["json_schema"].get("schema", {})
    elif wanted["type"] == "json_object":
        fields["json_schema"] = {"type": "object"}
    elif wanted["type"] != "text":
        raise RequestError(f"response_format {reprlib.repr(wanted['type'])} is not implemented")


def _translate_completion(fields: dict[str, Any]) -> None:
    prompt = fields.pop("prompt", None)
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        if len(prompt) > 1:
            raise RequestError("a line takes one prompt: give each a line of its own")
        [prompt] = prompt
    if prompt is None or "messages" in fields:
        raise RequestError(f"the body for {COMPLETIONS} takes a prompt, and no messages")
    fields["prompt_token_ids" if isinstance(prompt, list) else "prompt"] = prompt


def _translate_chat(fields: dict[str, Any]) -> None:
    if "messages" not in fields:
        raise RequestError(f"the body for {CHAT} takes messages")
    alternatives = fields.pop("top_logprobs", 0)
    if fields.pop("logprobs", False):
        fields["logprobs"] = alternatives
    elif alternatives:
        raise RequestError("top_logprobs needs logprobs")
    if "reasoning_effort" in fields:
        effort = {"reasoning_effort": fields.pop("reasoning_effort")}
        fields["chat_template_kwargs"] = effort | fields.get("chat_template_kwargs", {})
    if forces_call(fields):
        fields["json_schema"] = _call_schema(fields["tool_choice"], fields.get("tools", []))
    if fields.pop("tool_choice", None) == "none":
        fields.pop("tools", None)


def _call_schema(choice: Any, tools: list[dict[str, Any]]) -> dict[str, Any]:
    functions = [tool["function"] for tool in tools]
    if choice != "required":
        functions = [each for each in functions if each["name"] == choice["function"]["name"]]
    if not functions:
        raise RequestError("tool_choice names no function among the tools")
    calls = []
    for number, function in enumerate(functions):
        # With an id, a schema's references start from its own root.
        arguments = {"$id": f"tool-{number}"} | (function.get("parameters") or _NO_PARAMETERS)
        parts = {"name": {"const": function["name"]}, "arguments": arguments}
        closed = {"required": list(parts), "additionalProperties": False}
        calls.append({"type": "object", "properties": parts, **closed})
    return {"anyOf": calls}
