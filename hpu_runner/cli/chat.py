"""`hpu-runner chat`."""

from __future__ import annotations

import io
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from hpu_runner.cli.conversation import Conversation
from hpu_runner.cli.options import (
    config_options,
    json_option,
    make_config,
    sampling_options,
    system_option,
)
from hpu_runner.cli.output import EXIT_FAILED, printable, warn, write, write_json
from hpu_runner.cli.records import result_fields
from hpu_runner.cli.start import engine_for
from hpu_runner.cli.stats import stats_file, stats_option, write_stats
from hpu_runner.errors import RequestError
from hpu_runner.model_runner.sampling_params import SamplingParams

if TYPE_CHECKING:
    from hpu_runner.engine.engine import Engine
    from hpu_runner.engine.intake import Prompt
    from hpu_runner.engine.results import Result

_DEFAULT_MAX_TOKENS = 2048
_KEYS = "Ctrl-C stops an answer, /clear forgets the history, and Ctrl-D or /exit ends the chat."


class _CtrlCError(Exception):
    """Drops a line or stops an answer. A `KeyboardInterrupt` would end the program."""


@click.command()
@system_option
@stats_option
@json_option
@config_options
@sampling_options
def chat(
    system: str | None,
    stats: Path | None,
    as_json: bool,
    settings: dict[str, Any],
    sampling: dict[str, Any],
) -> None:
    """Talk to a model. From a pipe, each line is a message.

    Here --max-tokens is 2048 by default.
    """
    if "n" in sampling:
        raise click.UsageError("a chat goes on from one answer, so it takes no --n")
    params = SamplingParams(**{"max_tokens": _DEFAULT_MAX_TOKENS} | sampling)
    on_terminal, failed = sys.stdin.isatty(), False
    with engine_for(
        "generate", make_config(settings, sampling.get("lora")), stats_file(stats)
    ) as engine:
        conversation = Conversation(engine, params, system)
        # On a terminal, a Ctrl-C that comes just after its answer has ended means nothing.
        with _noting_ctrl_c() if on_terminal else nullcontext():
            for text in _typed(conversation.clear) if on_terminal else _piped():
                try:
                    _answer(engine, conversation, text, params, as_json)
                except RequestError as error:
                    failed = True
                    warn(f"Error: {error.reason}")
                    if as_json:
                        write_json({"error": error.reason})
        write_stats(engine, stats)
    if failed and not on_terminal:
        sys.exit(EXIT_FAILED)


def _typed(clear: Callable[[], None]) -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    session: PromptSession[str] = PromptSession(
        "> ", output=create_output(always_prefer_tty=True), interrupt_exception=_CtrlCError
    )
    warn(_KEYS)
    while True:
        try:
            text = session.prompt(handle_sigint=False)
        except _CtrlCError:
            continue
        except EOFError:
            return
        if text.strip() == "/exit":
            return
        if text.strip() == "/clear":
            clear()
        elif text.strip():
            yield text


def _piped() -> Iterator[str]:
    # The tokenizer refuses a line that is not UTF-8, and only that line.
    lines = io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig", "surrogateescape")
    return (line.removesuffix("\n") for line in lines if line.strip())


def _answer(
    engine: Engine, conversation: Conversation, text: str, params: SamplingParams, as_json: bool
) -> None:
    """An answer that is stopped stays in the history, as far as it got."""
    pieces: list[str] = []
    result: Result | None = None

    def prompts() -> Iterator[Prompt | None]:
        """The engine asks for more between any two steps, which is where it is safe to stop."""
        yield conversation.prompt(text)
        while result is None:
            if presses:
                raise _CtrlCError
            yield None

    with (
        _noting_ctrl_c() as presses,
        suppress(_CtrlCError),
        closing(engine.stream(prompts(), params)) as deltas,
    ):
        for delta in deltas:
            pieces.append(delta.text or "")
            result = delta.result
            if not as_json:
                write(printable(pieces[-1]))
    answer, error = "".join(pieces), result.error if result else None
    if not as_json and (answer or not error):
        write("\n")
    if error:
        raise RequestError(error)
    if as_json:
        write_json(result_fields(result) if result else {"text": answer, "finish_reason": "abort"})
    elif result and result.finish_reason == "length" and sys.stdin.isatty():
        warn("(cut short by max_tokens or max_model_len)")
    if result or answer:
        conversation.add(text, answer)


@contextmanager
def _noting_ctrl_c() -> Iterator[list[int]]:
    """The list gets an item for each Ctrl-C, which does nothing else, however often it comes."""
    presses: list[int] = []
    before = signal.getsignal(signal.SIGINT)
    try:
        if before != signal.SIG_IGN:
            signal.signal(signal.SIGINT, lambda number, _: presses.append(number))
        yield presses
    finally:
        signal.signal(signal.SIGINT, before)
