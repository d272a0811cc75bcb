"""`hpu-runner generate`."""

from __future__ import annotations

import io
import itertools
import json
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from hpu_runner.cli.answers import Answer, AnswerWriter
from hpu_runner.cli.jsonl import Line, read_jsonl
from hpu_runner.cli.options import config_options, json_option, make_config, sampling_options
from hpu_runner.cli.output import exit_if_failed, write_json
from hpu_runner.cli.output_files import STDOUT_NAMES, writing
from hpu_runner.cli.progress import progress_bar
from hpu_runner.cli.request_lines import REQUEST_KEYS, to_request
from hpu_runner.cli.start import engine_for
from hpu_runner.engine import interrupt
from hpu_runner.errors import RequestError
from hpu_runner.model_runner.sampling_params import SamplingParams

if TYPE_CHECKING:
    from hpu_runner.engine.engine import Engine
    from hpu_runner.engine.intake import Prompt


@click.command()
@click.option("--prompt", "prompts", multiple=True, help="A prompt. Repeatable.")
@click.option(
    "--input", "file", type=click.File("rb"), help="Requests as JSON Lines; - is standard input."
)
@click.option("--chat", is_flag=True, help="Send each text prompt as a user's chat message.")
@click.option(
    "--stats",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the run's counts here, as JSON.",
)
@json_option
@config_options
@sampling_options
def generate(
    prompts: tuple[str, ...],
    file: io.BufferedIOBase | None,
    chat: bool,
    stats: Path | None,
    as_json: bool,
    settings: dict[str, Any],
    sampling: dict[str, Any],
) -> None:
    """Complete prompts.

    A line of --input has one of prompt, prompt_token_ids and messages. It may have an id, and any
    of the options from --max-tokens on (as max_tokens), which then beats the flag.
    """
    if bool(prompts) == (file is not None):
        raise click.UsageError("give either --prompt or --input")
    config, flags = make_config(settings), SamplingParams(**sampling)
    output = None if stats in STDOUT_NAMES else stats
    with engine_for("generate", config, output) as engine, progress_bar(file, len(prompts)) as bar:
        writer = AnswerWriter(as_json=as_json, headings=len(prompts) != 1, on_end=bar.update)
        lines: Iterable[Line | None] = (
            [Line(None, index, {"prompt": text}) for index, text in enumerate(prompts)]
            if file is None
            else read_jsonl(file, REQUEST_KEYS, may_wait=writer.is_idle)
        )
        with interrupt.held(), closing(writer):
            _answer(engine, lines, flags, writer, chat=chat, partial=not as_json)
        if output is not None:
            with writing(output):
                output.write_text(json.dumps(engine.stats()) + "\n", encoding="utf-8")
        elif stats is not None:
            write_json(engine.stats())
    exit_if_failed(writer.failed, writer.ended)


def _answer(
    engine: Engine,
    lines: Iterable[Line | None],
    flags: SamplingParams,
    writer: AnswerWriter,
    *,
    chat: bool,
    partial: bool,
) -> None:
    running: dict[int, Answer] = {}  # by the engine's index, which skips the malformed lines
    indices = itertools.count()
    params: deque[SamplingParams] = deque()

    def prompts() -> Iterator[Prompt | None]:
        for line in lines:
            if line is None:
                yield None
                continue
            answer = writer.expect(line)
            try:
                prompt, own = to_request(line, flags, chat)
            except RequestError as error:
                answer.error = error.reason
                with interrupt.held():
                    writer.flush()
                continue
            running[next(indices)] = answer
            params.append(own)
            yield prompt

    with closing(engine.stream(prompts(), iter(params.popleft, None), partial=partial)) as deltas:
        for delta in deltas:
            answer = running.pop(delta.index) if delta.result else running[delta.index]
            answer.add(delta)
            writer.flush()
