"""What `embed`, `rerank`, `classify` and `score` share: lines of texts in, values for each out."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import click

from hpu_runner.cli.jsonl import OPENAI_KEYS, Line, read_jsonl
from hpu_runner.cli.openai_batch import embeddings
from hpu_runner.cli.options import Callback
from hpu_runner.cli.output import printable, write, write_json
from hpu_runner.cli.progress import progress_bar
from hpu_runner.engine import interrupt
from hpu_runner.errors import RequestError

if TYPE_CHECKING:
    from hpu_runner.engine.engine import Engine
    from hpu_runner.engine.values import Outcome

_GROUP = 256  # lines handed to the engine at a time

truncate_option = click.option(
    "--truncate", is_flag=True, help="Cut what is over max_model_len, instead of refusing it."
)


@dataclass
class _Asked:
    """A line, and its texts to run. Only one in OpenAI's format can have several."""

    line: Line
    inputs: Sequence[Any]
    outcomes: dict[int, Outcome] = field(default_factory=dict)  # by input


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
    *,
    takes_openai: bool = False,
) -> tuple[int, int]:
    """Write for each line the `fields` of its task's values. Returns (failed lines, all lines).

    `make` gives the task for a line's text, or for its tuple of texts if there are several `keys`.
    """
    from hpu_runner.engine.values import values_as_done

    failed = total = 0
    with progress_bar(file) as bar:
        for lines in _groups(file, [*keys, *OPENAI_KEYS * takes_openai]):
            group = [_Asked(line, _inputs(line, keys)) for line in lines]
            places = [(asked, at) for asked in group for at in range(len(asked.inputs))]
            news = values_as_done(engine._loop, make, (asked.inputs[at] for asked, at in places))
            with interrupt.held(), closing(news):
                try:
                    for index, outcome in news:
                        asked, at = places[index]
                        asked.outcomes[at] = outcome
                        asked.line.error = asked.line.error or outcome.error
                finally:  # a run that is cut short keeps what it has finished
                    for asked in group:
                        if len(asked.outcomes) == len(asked.inputs):
                            _write(asked, fields, engine.config.model, as_json)
            failed += sum(line.error is not None for line in lines)
            total += len(lines)
            bar.update(len(lines))
    return failed, total


def _groups(file: io.BufferedIOBase, keys: Sequence[str]) -> Iterator[list[Line]]:
    """A group ends early when a pipe has no more for now."""
    lines: list[Line] = []
    for line in read_jsonl(file, keys, may_wait=lambda: not lines):
        if line is not None:
            lines.append(line)
        if line is None or len(lines) == _GROUP:
            yield lines
            lines.clear()
    yield lines


def _inputs(line: Line, keys: Sequence[str]) -> Sequence[Any]:
    """A line that has none gets an error."""
    try:
        if line.error is not None:
            return []
        if line.is_openai:
            return embeddings.texts_of(line)
        for key in keys:
            if not isinstance(line.fields.get(key), str):
                raise RequestError(f"{key} is required, as a string")
        return [itemgetter(*keys)(line.fields)]
    except RequestError as error:
        line.error = error.reason
        return []


def _write(
    asked: _Asked, fields: Callable[[Any], dict[str, Any]], model: str, as_json: bool
) -> None:
    line, outcomes = asked.line, [outcome for _, outcome in sorted(asked.outcomes.items())]
    if line.is_openai:
        write_json(embeddings.response(line, outcomes, model))
    elif as_json:
        write_json(
            line.failure(line.error) if line.error else line.record(fields(outcomes[0].values))
        )
    elif line.error:
        line.report(line.error)
    else:
        write(
            "\t".join([_word(line.id), *map(_column, fields(outcomes[0].values).values())]) + "\n"
        )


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
