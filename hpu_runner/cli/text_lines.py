"""What `embed`, `rerank`, `classify` and `score` share: lines of texts in, values for each out."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import click

from hpu_runner.cli.jsonl import Line, read_jsonl
from hpu_runner.cli.options import Callback
from hpu_runner.cli.output import printable, write, write_json
from hpu_runner.cli.progress import progress_bar
from hpu_runner.engine import interrupt

if TYPE_CHECKING:
    from hpu_runner.engine.engine import Engine

_GROUP = 256  # lines handed to the engine at a time

truncate_option = click.option(
    "--truncate", is_flag=True, help="Cut what is over max_model_len, instead of refusing it."
)


def input_option(keys: Sequence[str] = ("text",)) -> Callable[[Callback], Callback]:
    text = f"JSON Lines of {{id, {', '.join(keys)}}}; - is standard input."
    return click.option("--input", "file", type=click.File("rb"), required=True, help=text)


def answer_texts(
    file: io.BufferedIOBase,
    engine: Engine,
    make: Callable[[Any], Any],
    fields: Callable[[Any], dict[str, Any]],
    as_json: bool,
    keys: Sequence[str] = ("text",),
) -> tuple[int, int]:
    """Write for each line the `fields` of its task's values. Returns (failed lines, all lines).

    `make` gives the task for a line's text, or for its tuple of texts if there are several `keys`.
    """
    failed = total = 0
    with progress_bar(file) as bar:
        for lines in _groups(file, keys):
            good = [line for line in lines if line.error is None]
            texts = [itemgetter(*keys)(line.fields) for line in good]
            values = {}
            with interrupt.held(), closing(engine._values_as_done(make, texts)) as news:
                try:
                    for index, found, error in news:
                        good[index].error = error
                        values[good[index].number] = fields(found) if found else {}
                finally:  # a run that is cut short keeps what it has finished
                    for line in lines:
                        if line.error or line.number in values:
                            _write(line, values.get(line.number, {}), as_json)
            failed += sum(line.error is not None for line in lines)
            total += len(lines)
            bar.update(len(lines))
    return failed, total


def _groups(file: io.BufferedIOBase, keys: Sequence[str]) -> Iterator[list[Line]]:
    """A group ends early when a pipe has no more for now."""
    lines: list[Line] = []
    for line in read_jsonl(file, keys, may_wait=lambda: not lines):
        if line is not None:
            for key in keys:
                if line.error is None and not isinstance(line.fields.get(key), str):
                    line.error = f"{key} is required, as a string"
            lines.append(line)
        if line is None or len(lines) == _GROUP:
            yield lines
            lines.clear()
    yield lines


def _write(line: Line, fields: dict[str, Any], as_json: bool) -> None:
    if as_json:
        write_json(line.failure(line.error) if line.error else line.record(fields))
    elif line.error:
        line.report(line.error)
    else:
        write("\t".join([_word(line.id), *map(_column, fields.values())]) + "\n")


def _column(value: Any) -> str:
    if isinstance(value, dict):
        return "\t".join(f"{_word(label)}={x:.6g}" for label, x in value.items())
    if isinstance(value, list):
        return " ".join(f"{x:.6g}" for x in value)
    if isinstance(value, bool):
        return str(value).lower()
    return _word(value) if isinstance(value, str) else f"{value:.6g}"


def _word(value: object) -> str:
    return printable(" ".join(str(value).split()))
