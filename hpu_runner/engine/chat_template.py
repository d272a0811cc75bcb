"""Renders chat messages as transformers does, in Jinja's sandbox: a template is a stranger's."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from hpu_runner.errors import RequestError
from hpu_runner.models.files.json_file import read_bytes, read_object, without_nulls


class ChatTemplate:
    """Its faults are `RequestError`s, because prompts that are not chats can still run."""

    def __init__(self, folder: Path) -> None:
        try:
            config = _read_optional(folder / "tokenizer_config.json")
            source = _template_source(folder, config)
            self._template = _environment().from_string(source) if source else None
            self._tokens = _named_tokens(_read_optional(folder / "special_tokens_map.json"))
            self._tokens |= _named_tokens(config)
        except Exception as error:
            raise RequestError(f"the model's chat template cannot be read: {error}") from None

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """The conversation, up to where the assistant's answer starts."""
        if self._template is None:
            raise RequestError("this model has no chat template; give it a plain prompt")
        plain = [_checked(number, message) for number, message in enumerate(messages, 1)]
        try:
            return self._template.render(
                self._tokens, messages=plain, tools=None, documents=None, add_generation_prompt=True
            )
        except Exception as error:  # a template can fail in any way that Python can
            raise RequestError(f"the chat template refused the messages: {error}") from None


def _checked(number: int, message: object) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"message {number} should have a role and a content")
    if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
        raise RequestError(f"the content of message {number} should be text")
    return without_nulls(dict(message))  # templates ask whether a key is there


def _read_optional(path: Path) -> dict[str, Any]:
    return read_object(path) if path.exists() else {}


def _template_source(folder: Path, config: dict[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return read_bytes(path).decode("utf-8-sig")
    source = config.get("chat_template")
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    return source


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """`bos_token` and its kin, each saved as text or as an object with a content."""
    return {
        name: value if isinstance(value, str) else value["content"]
        for name, value in config.items()
        if name.endswith("_token") and isinstance(value, str | dict)
    }


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it is just its body."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it so

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _environment() -> ImmutableSandboxedEnvironment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment
