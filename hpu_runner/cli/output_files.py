"""The files that a command writes: none may be one that it reads, and a failure names the file."""

from __future__ import annotations

import io
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import click

from hpu_runner.cli.output import WriteError
from hpu_runner.errors import ConfigError

# Opened, these would reach standard error: see `reserve_stdout`.
STDOUT_NAMES = (Path("/dev/stdout"), Path("/dev/fd/1"))


def check_outputs(
    output: Path | None = None,
    also_read: Iterable[str | Path | None] = (),
    logs: Iterable[Path] = (),
) -> None:
    """Refuse an `output`, a log or a standard output that is a file which the command reads.

    Those are the files among the running command's other parameters, and `also_read`.
    """
    given = click.get_current_context().params.values()
    values = [item for value in given for item in (value if isinstance(value, tuple) else [value])]
    files = [item for item in values if isinstance(item, Path | io.IOBase) and item is not output]
    files = [file for file in files if file not in STDOUT_NAMES]
    inputs = {_identity(file) for file in (*files, *also_read) if file} - {None}
    results = _identity(sys.stdout)
    if results in inputs:
        raise ConfigError("standard output goes to a file that this command reads")
    for written in (output, *logs):
        if written and _identity(written) in inputs:
            raise ConfigError(f"{written} is an input of this command; write to another file")
    if output and results and _identity(output) == results:
        raise ConfigError(f"{output} is where standard output goes; write to another file")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Gives a failed write the name of its file, which only a failed open has."""
    try:
        yield
    except OSError as error:
        if error.filename or isinstance(error, BrokenPipeError):
            raise
        raise WriteError(str(path), error) from None


def _identity(file: str | Path | io.IOBase | IO[Any]) -> tuple[int, int] | None:
    """What all names of one regular file share. A terminal or a pipe has nothing to overwrite."""
    with suppress(OSError, ValueError):
        found = Path(file).stat() if isinstance(file, str | Path) else os.fstat(file.fileno())
        if stat.S_ISREG(found.st_mode):
            return found.st_dev, found.st_ino
    return None
