"""Reads JSON Lines as people save them, a line at a time. A bad line spoils only itself."""

from __future__ import annotations

import codecs
import io
import json
import re
import select
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from hpu_runner.cli.output import warn
from hpu_runner.errors import RequestError
from hpu_runner.validation import unknown_key

MAX_LINE_CHARACTERS = 2**24
MAX_NESTING = 32

OPENAI_KEYS = ("custom_id", "method", "url", "body")

_CHUNK_BYTES = 2**16
_FORM = "each line should be one JSON object"
_NOT_LINES = f"the input is JSON over several lines, but {_FORM}; `jq -c '.[]'` splits an array"
_OPENER = re.compile(r"\s*(\[|\[?\s*\{|\[\s*\{.*,)\s*")
_UTF16_MARKS = ("\udcff\udcfe", "\udcfe\udcff")
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # the surrogates stand for bytes that are not UTF-8


@dataclass
class Line:
    """One request as it was read. `fields` has no `id`, no `metadata` and no null."""

    number: int | None  # in its file, from 1; None for a request from the command line
    id: str | int
    fields: dict[str, Any]
    error: str | None = None
    metadata: Any = None  # the user's own, which goes to the output as it is
    is_identified: bool = True  # False if it is too broken to tell whether it has an id
    is_openai: bool = False  # whether it is in OpenAI's batch format

    def record(self, fields: dict[str, Any]) -> dict[str, Any]:
        """The line of output that has these fields."""
        own = {} if self.metadata is None else {"metadata": self.metadata}
        return {"id": self.id, **fields, **own}

    def failure(self, reason: str) -> dict[str, Any]:
        where = "" if self.number is None else f"line {self.number}: "
        return self.record({"error": where + reason})

    def report(self, reason: str) -> None:
        """The same for people, on standard error."""
        warn(f"Error in request {self.id!r}: {self.failure(reason)['error']}")


def read_jsonl(
    file: io.BufferedIOBase, keys: Collection[str], may_wait: Callable[[], bool] = lambda: True
) -> Iterator[Line | None]:
    """The file's lines. A line's default id is its index among those that are not blank.

    Gives None when a pipe has nothing yet, and `may_wait` says that there is other work to do.
    Raises `RequestError` for a file in another format, where every line would be a bad one.
    """
    number = index = 0
    takes_openai, is_openai = "custom_id" in keys, False
    opener: Line | None = None  # a first line that may open a JSON value of many lines
    for text in _text_lines(file, may_wait):
        if text is None:
            yield None
            continue
        number += 1
        if number == 1 and text.startswith(_UTF16_MARKS):
            raise RequestError("the input is UTF-16, not UTF-8 text; save the file as UTF-8")
        text = text.lstrip("\ufeff")  # files that were joined keep a byte-order mark each
        if len(text) <= MAX_LINE_CHARACTERS and not text.strip():
            continue
        # A line that cannot be read is taken to be in the format of the one before it.
        is_openai = takes_openai and (is_openai or '"custom_id"' in text)
        line = Line(number, index, {}, is_identified=False, is_openai=is_openai)
        try:
            _fill(line, _parse(text), keys)
        except RequestError as error:
            line.error = error.reason
        index, is_openai = index + 1, line.is_openai
        if index == 1 and _OPENER.fullmatch(text):
            opener = line
            continue
        if opener is not None:
            if line.error is not None or text[0].isspace():
                raise RequestError(_NOT_LINES)
            yield opener
            opener = None
        yield line
    if opener is not None:
        yield opener


def estimate_lines(file: io.BufferedIOBase) -> int | None:
    if not file.seekable():
        return None
    start = file.tell()
    count = sum(chunk.count(b"\n") for chunk in iter(lambda: file.read(2**20), b""))
    file.seek(start)
    return count or None


def _text_lines(file: io.BufferedIOBase, may_wait: Callable[[], bool]) -> Iterator[str | None]:
    """The lines as text. `readline` would stall the running requests while a pipe is silent."""
    utf8 = codecs.getincrementaldecoder("utf-8-sig")("surrogateescape")
    decoder = io.IncrementalNewlineDecoder(utf8, translate=True)
    pieces: list[str] = []
    length, chunk = 0, None
    while chunk != b"":
        while not file.seekable() and not may_wait() and not select.select([file], [], [], 0)[0]:
            yield None
        chunk = file.read1(_CHUNK_BYTES)
        *ends, rest = decoder.decode(chunk, final=not chunk).split("\n")
        for end in ends:
            yield "".join(pieces) + end
            pieces, length = [], 0
        if length <= MAX_LINE_CHARACTERS:  # past that, it is enough to know that it is too long
            pieces.append(rest)
            length += len(rest)
    yield "".join(pieces)


def _parse(text: str) -> dict[str, Any]:
    if len(text) > MAX_LINE_CHARACTERS:
        raise RequestError(f"longer than {MAX_LINE_CHARACTERS:,} characters, the limit")
    if _NOT_TEXT.search(text):
        raise RequestError("not UTF-8 text; save the file as UTF-8")
    too_deep = RequestError(f"nested more than {MAX_NESTING} deep, the limit")
    try:
        value = json.loads(text.strip(), object_pairs_hook=without_duplicates)
    except json.JSONDecodeError as error:
        what = error.msg.removesuffix(" at")
        raise RequestError(f"not valid JSON: {what} at column {error.colno}; {_FORM}") from None
    except RecursionError:
        raise too_deep from None
    except RequestError:
        raise
    except ValueError:
        raise RequestError("a number has too many digits") from None
    if not isinstance(value, dict):
        raise RequestError(_FORM)
    if text.count("[") + text.count("{") > MAX_NESTING and _is_too_deep(value):
        raise too_deep
    return value


def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise RequestError(f"key {key[:40]!r} is set twice")
    return value


def _is_too_deep(value: object) -> bool:
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        inside = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in inside for item in items if isinstance(item, dict | list)]
    return bool(level)


def _fill(line: Line, value: dict[str, Any], keys: Collection[str]) -> None:
    line.is_openai = "custom_id" in keys and "custom_id" in value
    id_key = "custom_id" if line.is_openai else "id"
    given, line.metadata = value.pop(id_key, None), value.pop("metadata", None)
    if type(given) in (str, int):
        line.id = given
    elif given is not None:
        raise RequestError(f"{id_key} should be text or a whole number")
    line.is_identified = True
    known = OPENAI_KEYS if line.is_openai else [key for key in keys if key not in OPENAI_KEYS]
    for key in value:
        if key not in known:
            message = unknown_key(key, [id_key, *known])
            hinted = line.is_openai or message.endswith("?)")
            raise RequestError(message if hinted else f"{message}; your own go under metadata")
    line.fields = {key: item for key, item in value.items() if item is not None}
