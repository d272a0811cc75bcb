"""Renders chat templates, as transformers does, in a `LimitedProcess`.

A template is a stranger's program. Jinja's sandbox keeps it from files and from Python's objects,
but not from time and memory; the system's limits on the process do that.
"""

from __future__ import annotations

import functools
import json
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from hpu_runner.text.limited_worker import Answer


def answer(source: str, variables: dict[str, Any], max_characters: int) -> Answer:
    failure = "cannot be read"
    try:
        compiled = _compiled(source)
        failure = "refused the messages"
        for message in variables["messages"]:
            message["content"] = _as_expected(message, compiled)
        text = compiled.template.render(variables)
    except MemoryError:
        raise
    except Exception as error:  # a template can fail in any way that Python can
        return {"error": f"{failure}: {error}"}
    if len(text) > max_characters:
        return {"error": f"made {len(text):,} characters, which is too long for max_model_len"}
    return {"text": text}


class _Compiled(NamedTuple):
    """A template, and the forms in which it takes a message's content."""

    template: Template
    takes_parts: bool
    takes_text: bool


@functools.cache
def _compiled(source: str) -> _Compiled:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    tree = environment.parse(source)
    takes_parts = any(_is_content(loop.iter) for loop in tree.find_all(nodes.For))
    tests = {test.name for test in tree.find_all(nodes.Test) if _is_content(test.node)}
    takes_text = not takes_parts or bool(tests & {"string", "iterable", "sequence", "mapping"})
    return _Compiled(environment.from_string(tree), takes_parts, takes_text)


def _is_content(node: nodes.Node | None) -> bool:
    match node:
        case nodes.Filter(node=inner):
            return _is_content(inner)
        case nodes.Getattr(attr=name) | nodes.Name(name=name):
            return name == "content"
        case nodes.Getitem(arg=nodes.Const(value="content")):
            return True
    return False


def _as_expected(message: dict[str, Any], compiled: _Compiled) -> object:
    content = message["content"]
    if isinstance(content, list):
        return content if compiled.takes_parts else "\n".join(part["text"] for part in content)
    if compiled.takes_text or message["role"] == "tool":
        return content
    return [{"type": "text", "text": content}] if content else []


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
