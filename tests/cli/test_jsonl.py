import io
import json
import os

import pytest

from hpu_runner import RequestError
from hpu_runner.cli import jsonl
from hpu_runner.cli.jsonl import MAX_NESTING, read_jsonl

CLEAN = '{"id": "a", "text": "你好\u2028é"}\n{"text": "b"}\n'


def read(data):
    return list(read_jsonl(io.BytesIO(data), ["text", "seed"]))


@pytest.mark.parametrize("chunk", [1, 2**16])
@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\n\ufeff"),  # several such files, joined
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n", " \n\t\n"),
        CLEAN.rstrip(),
        CLEAN.replace('"b"', '"b", "id": null, "seed": null'),
    ],
)
def test_a_file_as_people_save_it(saved, chunk, monkeypatch):
    monkeypatch.setattr(jsonl, "_CHUNK_BYTES", chunk)
    lines = [(line.id, line.fields, line.error) for line in read(saved.encode())]
    assert lines == [("a", {"text": "你好\u2028é"}, None), (1, {"text": "b"}, None)]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b'{"text": "a",}', "not valid JSON"),
        (b'["a"]', "one JSON object"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "a", "text": "b"}', "'text' is set twice"),
        (b'{"txt": "a"}', "did you mean 'text'"),
        (b'{"id": [1]}', "id should be"),
        (b'{"text": ' + b"[" * MAX_NESTING + b"]" * MAX_NESTING + b"}", "nested"),
        (b"[" * 10**5, "nested"),
        (b'{"seed": ' + b"1" * 5000 + b"}", "too many digits"),
        (b" " * 10**6 + b"{}", "longer than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_and_the_next_is_read(bad, cause, monkeypatch):
    monkeypatch.setattr(jsonl, "MAX_LINE_CHARACTERS", 2 * 10**5)
    first, second, third = read(b'{"text": "a"}\r\n\r\n' + bad + b'\n{"text": "c"}')
    assert (first.error, third.error, third.id, third.fields) == (None, None, 2, {"text": "c"})
    assert (second.number, second.id) == (3, 1)
    assert cause in second.error


def test_a_silent_pipe_does_not_block_while_there_is_work():
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb") as source, os.fdopen(writer, "wb", buffering=0) as sink:
        lines = read_jsonl(source, ["text"], may_wait=lambda: False)
        sink.write(b'{"text": "a"}\n{"text": "b"}\n{"te')
        assert [next(lines).id, next(lines).id, next(lines)] == [0, 1, None]
        sink.write(b'xt": "c"}\n')
        assert next(lines).fields == {"text": "c"}


@pytest.mark.parametrize(
    ("saved", "hint"),
    [
        (json.dumps([{"text": "a"}, {"text": "b"}], indent=2).encode(), "several lines"),
        (json.dumps({"text": "a"}, indent=2).encode(), "several lines"),
        (b'[\n{"text": "a"},\n{"text": "b"}\n]', "several lines"),
        (b'[{"text": "a"},\n {"text": "b"}]', "several lines"),
        (CLEAN.encode("utf-16"), "UTF-16"),
    ],
    ids=range(5),
)
def test_a_file_in_another_format_gets_one_hint(saved, hint):
    with pytest.raises(RequestError, match=hint):
        next(read_jsonl(io.BytesIO(saved), ["text"]))


def test_a_first_line_that_was_cut_short_spoils_only_itself():
    cut, whole = read(b'{\n{"text": "a"}')
    assert "not valid JSON" in cut.error and whole.fields == {"text": "a"}
    assert [line.number for line in read(b"[")] == [1]
