"""What `embed` and `rerank` share: lines of `{id, text}` in, a value for each out."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

from hpu_runner.cli.jsonl import Line, read_jsonl
from hpu_runner.cli.output import exit_if_failed, printable, write, write_json
from hpu_runner.cli.progress import progress_bar

if TYPE_CHECKING:
    from hpu_runner.engine.results import Embedding, Score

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
    compute: Callable[[list[str]], Sequence[Embedding | Score]],
    key: str,
    as_json: bool,
) -> None:
    """Write the `key` of what `compute` makes of each line's text."""
    failed = total = 0
    with progress_bar(file) as bar:
        for lines in _groups(file):
            good = [line for line in lines if line.error is None]
            values = {}
            for line, result in zip(good, compute([x.fields["text"] for x in good]), strict=True):
                line.error, values[line.number] = result.error, getattr(result, key)
            for line in lines:
                _write(line, key, values.get(line.number), as_json)
                failed += line.error is not None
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


def _write(line: Line, key: str, value: Any, as_json: bool) -> None:
    if as_json:
        write_json(line.failure(line.error) if line.error else {"id": line.id, key: value})
    elif line.error:
        line.report(line.error)
    else:
        numbers = " ".join(f"{x:.6g}" for x in (value if isinstance(value, list) else [value]))
        write(f"{printable(' '.join(str(line.id).split()))}\t{numbers}\n")
