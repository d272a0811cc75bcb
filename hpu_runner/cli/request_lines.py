"""A line of `generate --input` or `bench --workload`, as a prompt and its options."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from hpu_runner.cli.jsonl import OPENAI_KEYS, Line
from hpu_runner.cli.openai_batch.requests import request_fields
from hpu_runner.errors import RequestError
from hpu_runner.model_runner.sampling_params import CONSTRAINTS, SamplingParams

if TYPE_CHECKING:
    from hpu_runner.engine.intake import Prompt

_PROMPT_KEYS = {
    "prompt": "text",
    "prompt_token_ids": "a list of whole numbers",
    "messages": "a list of objects with a role and a content",
}
_SYSTEM_ROLES = ("system", "developer")
REQUEST_KEYS = (*_PROMPT_KEYS, *SamplingParams.model_fields, *OPENAI_KEYS)


def to_request(
    line: Line,
    flags: SamplingParams,
    chat: bool,
    system: str | None = None,
    loras: Collection[str] = (),
) -> tuple[Prompt, SamplingParams]:
    """A line's own options beat the flags. Raises `RequestError`."""
    if line.error is not None:
        raise RequestError(line.error)
    options = request_fields(line.fields, flags, loras) if line.is_openai else dict(line.fields)
    given = [key for key in _PROMPT_KEYS if key in options]
    if len(given) != 1:
        has = " and ".join(given) or "none"
        raise RequestError(f"give one of prompt, prompt_token_ids and messages; it has {has}")
    prompt = options.pop(given[0])
    if not _is_well_formed(given[0], prompt):
        raise RequestError(f"{given[0]} should be {_PROMPT_KEYS[given[0]]}")
    if any(options.get(kind) is not None for kind in CONSTRAINTS):
        options = dict.fromkeys(CONSTRAINTS) | options
    is_chat = given[0] == "messages"
    if (chat or system is not None) and given[0] == "prompt" and not line.is_openai:
        prompt, is_chat = prompt and [{"role": "user", "content": prompt}], True
    if system is not None and is_chat and prompt and prompt[0].get("role") not in _SYSTEM_ROLES:
        prompt = [{"role": "system", "content": system}, *prompt]
    return prompt, flags.replace(**options) if options else flags


def _is_well_formed(key: str, value: object) -> bool:
    if key == "prompt":
        return isinstance(value, str)
    return isinstance(value, list) and {*map(type, value)} <= {dict if key == "messages" else int}
