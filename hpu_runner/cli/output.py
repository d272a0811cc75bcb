"""What commands write: results to standard output, everything else to standard error."""

from __future__ import annotations

import json
import os
import sys
from contextlib import suppress
from typing import Final, TextIO

EXIT_FAILED: Final = 1  # some request, the device or a write failed
EXIT_USAGE: Final = 2  # bad usage, configuration or model

_CONTROLS = [*range(0x20), *range(0x7F, 0xA0)]
_ESCAPES = {code: f"\\x{code:02x}" for code in _CONTROLS if chr(code) not in "\n\t"}
_ESCAPES |= {code: f"\\u{code:04x}" for code in range(0xD800, 0xE000)}
_LINE_ESCAPES = _ESCAPES | {0x09: "\\t", 0x0A: "\\n", 0x2028: "\\u2028", 0x2029: "\\u2029"}


class WriteError(Exception):
    """An output was opened, but could not take all that was written to it."""

    def __init__(self, name: str, cause: OSError) -> None:
        super().__init__(f"cannot write {name}: {cause.strerror or cause}")


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that it cannot drive a terminal."""
    return text.translate(_ESCAPES)


def one_line(text: str) -> str:
    """`printable`, with line breaks and tabs spelled out too, so that it cannot fake a line."""
    return text.translate(_LINE_ESCAPES)


def write(text: str) -> None:
    """Flushed at once, so that an interrupted run keeps what it had finished."""
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise WriteError("standard output", error) from None


def write_json(value: object) -> None:
    write(json.dumps(value) + "\n")


def warn(message: str) -> None:
    """One line on standard error. If nobody can read it, the work goes on all the same."""
    with suppress(OSError):
        print(one_line(message), file=sys.stderr, flush=True)


def fill_closed_streams() -> None:
    """Open the null device in place of a closed standard stream, whose number a file would get.

    Standard output is opened for reading, so that results fail to be written and do not vanish.
    """
    for number, name, access in (
        (0, "stdin", os.O_RDONLY),
        (1, "stdout", os.O_RDONLY),
        (2, "stderr", os.O_WRONLY),
    ):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, access), number)
            os.set_inheritable(number, True)
            stream = os.fdopen(number, "w" if number else "r", closefd=False)
            setattr(sys, name, stream)
            setattr(sys, f"__{name}__", stream)


def flush_or_discard(stream: TextIO) -> None:
    """Python flushes once more as it exits. Were that to fail, it would complain and exit 120."""
    try:
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def reserve_stdout() -> None:
    """Keep standard output for `sys.stdout`: native code and child processes get standard error."""
    if sys.stdout is sys.__stdout__ and sys.stdout is not None:
        sys.stdout = os.fdopen(
            os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace"
        )
        os.dup2(2, 1)


def exit_if_failed(failed: int, total: int) -> None:
    if not total:
        warn("the input has no requests")
    if failed:
        warn(f"{failed} of {total} requests failed")
        sys.exit(EXIT_FAILED)
