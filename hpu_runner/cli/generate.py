"""`hpu-runner generate`."""

from __future__ import annotations

import io
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from hpu_runner.cli.answer_file import open_answers
from hpu_runner.cli.answers import Answer, AnswerWriter, AsTheyEnd, InOrder
from hpu_runner.cli.jsonl import Line, read_jsonl
from hpu_runner.cli.options import (
    config_options,
    json_option,
    make_config,
    sampling_options,
    system_option,
)
from hpu_runner.cli.output import exit_if_failed
from hpu_runner.cli.output_files import STDOUT_NAMES
from hpu_runner.cli.progress import progress_bar
from hpu_runner.cli.request_lines import REQUEST_KEYS, to_request
from hpu_runner.cli.start import check_files, engine_for
from hpu_runner.cli.stats import stats_file, stats_option, write_stats
from hpu_runner.engine import interrupt
from hpu_runner.environment import launched_rank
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
@click.option(
    "--chat",
    is_flag=True,
    help="Send each text prompt as a user's chat message, as --system also does.",
)
@system_option
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the answers here, as JSON Lines, in the order in which they end.",
)
@click.option("--resume", is_flag=True, help="Run only the ids that --output lacks.")
@stats_option
@json_option
@config_options
@sampling_options
def generate(
    prompts: tuple[str, ...],
    file: io.BufferedIOBase | None,
    chat: bool,
    system: str | None,
    output: Path | None,
    resume: bool,
    stats: Path | None,
    as_json: bool,
    settings: dict[str, Any],
    sampling: dict[str, Any],
) -> None:
    """Complete prompts.

    A line of --input has one of prompt, prompt_token_ids and messages. It may have an id, metadata,
    and any of the options from --max-tokens on (as max_tokens), which then beats the flag. Lines in
    OpenAI's batch format are answered in its format.
    """
    if bool(prompts) == (file is not None):
        raise click.UsageError("give either --prompt or --input")
    if output in (*STDOUT_NAMES, Path("-")):
        output, as_json = None, True
    if resume and output is None:
        raise click.UsageError("--resume needs the file of --output")
    config, flags = make_config(settings, sampling.get("lora")), SamplingParams(**sampling)
    read = partial(to_request, flags=flags, chat=chat, system=system, loras=config.lora_modules)
    with ExitStack() as stack:
        answers = None
        if output and not launched_rank():  # a launcher runs this command for every rank
            check_files(config, output)
            answers = stack.enter_context(open_answers(output, resume=resume))
        engine = stack.enter_context(engine_for("generate", config, stats_file(stats)))
        bar = stack.enter_context(progress_bar(file, len(prompts), to_file=bool(answers)))
        writer = (
            AsTheyEnd(engine, bar.update, answers)
            if answers
            else InOrder(engine, bar.update, as_json=as_json, headings=len(prompts) != 1)
        )
        lines: Iterable[Line | None] = (
            [Line(None, index, {"prompt": text}) for index, text in enumerate(prompts)]
            if file is None
            else read_jsonl(file, REQUEST_KEYS, may_wait=writer.is_idle)
        )
        with interrupt.held(), closing(writer):
            _answer(engine, lines, read, writer, streams=not (as_json or answers))
        if isinstance(writer, AsTheyEnd):
            writer.warn_of_strangers()
        write_stats(engine, stats)
    exit_if_failed(writer.failed, writer.ended)


def _answer(
    engine: Engine,
    lines: Iterable[Line | None],
    read: Callable[[Line], tuple[Prompt, SamplingParams]],
    writer: AnswerWriter,
    *,
    streams: bool,
) -> None:
    running: dict[int, Answer] = {}  # by the engine's index, which skips the malformed lines
    indices = itertools.count()
    params: deque[SamplingParams] = deque()

    def prompts() -> Iterator[Prompt | None]:
        for line in lines:
            if line is None:
                yield None
                continue
            if not (answer := writer.expect(line)):
                continue
            try:
                prompt, own = read(line)
            except RequestError as error:
                answer.error = error.reason
                with interrupt.held():
                    writer.update(answer)
                continue
            running[next(indices)] = answer
            params.append(own)
            yield prompt

    with closing(engine.stream(prompts(), iter(params.popleft, None), partial=streams)) as deltas:
        for delta in deltas:
            answer = running.pop(delta.index) if delta.result else running[delta.index]
            answer.add(delta)
            writer.update(answer)
