"""The command group: finds a subcommand, and turns its failures into exit statuses."""

from __future__ import annotations

import importlib
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import click

from hpu_runner import __version__
from hpu_runner.cli.output import (
    EXIT_FAILED,
    EXIT_USAGE,
    WriteError,
    fill_closed_streams,
    flush_or_discard,
    reserve_stdout,
    warn,
    write,
)
from hpu_runner.engine.interrupt import Stopper, stopping_on
from hpu_runner.errors import DeviceError, RunnerError
from hpu_runner.paddle_import import keeping_signals

# Each is a click command of that name in cli/<name>.py, imported when it is needed.
COMMANDS = (
    *("generate", "chat", "score", "bench", "perplexity", "embed", "rerank", "classify"),
    *("calibrate", "estimate", "profile", "buckets", "verify"),
)


class _Commands(click.Group):
    """The subcommands, each of which is imported only when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"hpu_runner.cli.{cmd_name}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def main(self, *args: Any, **kwargs: Any) -> Any:
        fill_closed_streams()
        try:
            return super().main(*args, **kwargs)
        except OSError as error:  # from click's own help and usage messages
            _fail(f"cannot write standard output: {error.strerror}", EXIT_FAILED)
        finally:
            flush_or_discard(sys.stdout)
            flush_or_discard(sys.stderr)

    def invoke(self, ctx: click.Context) -> Any:
        reserve_stdout()
        os.environ.setdefault("GLOG_minloglevel", "1")  # or Paddle narrates each rank's connections
        try:
            with _ending_on_signals(), keeping_signals():
                super().invoke(ctx)
                write("")
        except BrokenPipeError:
            sys.exit(128 + signal.SIGPIPE)
        except MemoryError:
            _fail("out of memory", EXIT_FAILED)
        except (DeviceError, WriteError) as error:
            _fail(str(error), EXIT_FAILED)
        except RunnerError as error:
            _fail(str(error), EXIT_USAGE)
        except OSError as error:
            where = f"{error.filename}: " if error.filename else ""
            _fail(f"{where}{error.strerror or error}", EXIT_USAGE)


@contextmanager
def _ending_on_signals() -> Iterator[None]:
    """A signal decides the status, whatever error it has turned into on its way up."""
    stopper = Stopper()
    try:
        with stopping_on(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as stopper:
            yield
    except BaseException as error:
        by_key = isinstance(error, KeyboardInterrupt) or isinstance(
            error.__cause__, KeyboardInterrupt
        )
        number = stopper.signal or (signal.SIGINT if by_key else None)
        if number is None:
            raise
        if number == signal.SIGINT:
            warn("Error: interrupted")
        sys.exit(128 + number)


def _fail(message: str, status: int) -> NoReturn:
    warn(f"Error: {message}")
    sys.exit(status)


@click.group(
    cls=_Commands,
    name="hpu-runner",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, message="hpu-runner %(version)s")
def main() -> None:
    """Run language models with PaddlePaddle, on Intel Gaudi or a CPU.

    \b
    hpu-runner generate --model HuggingFaceTB/SmolLM2-135M-Instruct --chat --prompt Hi

    Results go to standard output, progress and logs to standard error. Exit status: 0 done,
    1 some request or a write failed, 2 bad usage, configuration or model.
    """
