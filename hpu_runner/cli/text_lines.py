"""What `embed`, `rerank` and `classify` share: lines of `{id, text}` in, a value for each out."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

import click

from hpu_runner.cli.jsonl import Line, read_jsonl
from hpu_runner.cli.output import exit_if_failed, printable, write, write_json
from hpu_runner.cli.progress import progress_bar
from hpu_runner.engine import interrupt

if TYPE_CHECKING:
    from hpu_runner.engine.engine import Engine
    from hpu_runner.engine.pooling_intake import MakeTask

_GROUP = 256  # lines handed to the engine at a time

input_option = click.option(
    "--input",
    "file",
    type=click.File("rb"),
    required=True,
    help="JSON Lines of {id, text}; - is standard input.",
)
truncate_option = click.option(
    "--truncate", is_flag=True, help="Cut what is over max_model_len, instead of refusing it."
)


def answer_texts(
    file: io.BufferedIOBase,
    engine: Engine,
    make: MakeTask,
    fields: Callable[[list[float]], dict[str, Any]],
    as_json: bool,
) -> None:
    """Write for each line the `fields` of its task's values."""
    failed = total = 0
    with progress_bar(file) as bar:
        for lines in _groups(file):
            good = [line for line in lines if line.error is None]
            texts = [line.fields["text"] for line in good]
            values = {}
            with interrupt.held(), closing(engine._pool_as_done(make, texts)) as news:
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
    exit_if_failed(failed, total)


def _groups(file: io.BufferedIOBase) -> Iterator[list[Line]]:
    """A group ends early when a pipe has no more for now."""
    lines: list[Line] = []
    for line in read_jsonl(file, ["text"], may_wait=lambda: not lines):
        if line is not None:
            if line.error is None and not isinstance(line.fields.get("text"), str):
                line.error = "text is required, as a string"
            lines.append(line)
        if line is None or len(lines) == _GROUP:
            yield lines
            lines.clear()
    yield lines


def _write(line: Line, fields: dict[str, Any], as_json: bool) -> None:
    if as_json:
        write_json(line.failure(line.error) if line.error else {"id": line.id, **fields})
    elif line.error:
        line.report(line.error)
    else:
        write("\t".join([_word(line.id), *map(_column, fields.values())]) + "\n")


def _column(value: Any) -> str:
    if isinstance(value, dict):
        return "\t".join(f"{_word(label)}={x:.6g}" for label, x in value.items())
    if isinstance(value, list):
        return " ".join(f"{x:.6g}" for x in value)
    return _word(value) if isinstance(value, str) else f"{value:.6g}"


def _word(value: object) -> str:
    return printable(" ".join(str(value).split()))
