"""What commands write: results to standard output, everything else to standard error."""

from __future__ import annotations

import json
import os
import sys
from typing import Final

EXIT_FAILED: Final = 1  # some request failed
EXIT_USAGE: Final = 2  # bad usage, configuration or model

_CONTROLS = [*range(0x20), *range(0x7F, 0xA0)]
_ESCAPES = {code: f"\\x{code:02x}" for code in _CONTROLS if chr(code) not in "\n\t"}
_ESCAPES |= {code: f"\\u{code:04x}" for code in range(0xD800, 0xE000)}


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that it cannot drive a terminal."""
    return text.translate(_ESCAPES)


def write(text: str) -> None:
    """Flushed at once, so that an interrupted run keeps what it had finished."""
    sys.stdout.write(text)
    sys.stdout.flush()


def write_json(value: object) -> None:
    write(json.dumps(value) + "\n")


def warn(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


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
