"""The command group: finds a subcommand, and turns its failures into exit statuses."""

from __future__ import annotations

import importlib
import os
import signal
import sys
from typing import Any, NoReturn

import click

from hpu_runner import __version__
from hpu_runner.cli.output import EXIT_FAILED, EXIT_USAGE, reserve_stdout, warn
from hpu_runner.errors import DeviceError, RunnerError

# Each is a click command of that name in cli/<name>.py, imported when it is needed.
COMMANDS = ("generate", "bench", "perplexity", "embed", "rerank", "profile", "buckets", "verify")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"hpu_runner.cli.{cmd_name}")
        command: click.Command = getattr(module, cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        reserve_stdout()
        os.environ.setdefault("GLOG_minloglevel", "1")  # or Paddle narrates each rank's connections
        try:
            super().invoke(ctx)
            sys.stdout.flush()
        except KeyboardInterrupt:
            _interrupted()
        except ImportError as error:  # what Ctrl-C turns into while Paddle's extension loads
            if not isinstance(error.__cause__, KeyboardInterrupt):
                raise
            _interrupted()
        except BrokenPipeError:
            _discard_stdout()
            sys.exit(128 + signal.SIGPIPE)
        except MemoryError:
            _fail("out of memory", EXIT_FAILED)
        except DeviceError as error:
            _fail(str(error), EXIT_FAILED)
        except RunnerError as error:
            _fail(str(error), EXIT_USAGE)
        except OSError as error:
            where = f"{error.filename}: " if error.filename else ""
            _fail(f"{where}{error.strerror or error}", EXIT_USAGE)


def _interrupted() -> NoReturn:
    _fail("interrupted", 128 + signal.SIGINT)


def _fail(message: str, status: int) -> NoReturn:
    warn(f"Error: {message}")
    try:
        sys.stdout.flush()
    except OSError:
        _discard_stdout()
    sys.exit(status)


def _discard_stdout() -> None:
    """Python flushes once more as it exits, and would complain again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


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
    1 some request failed, 2 bad usage, configuration or model.
    """
