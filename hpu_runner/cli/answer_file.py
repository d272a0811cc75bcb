"""The file of `generate --output`: a JSON line for each request, in the order in which they end.

The answers are the job's only state. Each is appended whole, so a kill can tear only the last.
"""

from __future__ import annotations

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import Any

from hpu_runner.cli.jsonl import Line
from hpu_runner.cli.output import warn
from hpu_runner.cli.output_files import writing
from hpu_runner.errors import ConfigError

_OPENING = b'{"id": '  # how every record starts
Key = tuple[str, str | int]


def key_of(line: Line) -> Key:
    """What a request is known by. A line too broken to show its id must not take another's."""
    return ("id", line.id) if line.is_identified else ("line", line.number or 0)


class AnswerFile:
    """An open answer file, and the requests that it had when it was opened."""

    def __init__(self, path: Path, file: FileIO) -> None:
        self.path, self._file = path, file
        self.failed_before: dict[Key, bool] = {}  # for each of those, whether it has an error

    def append(self, line: Line, record: dict[str, Any]) -> None:
        mark = {} if line.is_identified else {"line": line.number}
        self._write(json.dumps(record | mark).encode() + b"\n")

    def read_back(self) -> None:
        """Note the answers, and drop a torn one. Any other file is refused, and left as it is."""
        end = 0
        with self.path.open("rb") as lines:
            for number, text in enumerate(lines, 1):
                if text.strip() and not self._note(text):
                    if not _is_torn(text):
                        raise ConfigError(
                            f"cannot resume {self.path}: line {number} is no answer of generate's"
                        )
                    warn(f"the last line of {self.path} was cut short, so its request runs again")
                    self._file.truncate(end)
                elif not text.endswith(b"\n"):
                    self._write(b"\n")
                    return
                end += len(text)

    def _note(self, text: bytes) -> bool:
        try:
            record = json.loads(text)
            name = record["custom_id"] if "response" in record else record["id"]
            key: Key = ("line", record["line"]) if "line" in record else ("id", name)
            if record.keys().isdisjoint(("error", "finish_reason", "choices")):
                return False
            self.failed_before[key] = record.get("error") is not None
        except (ValueError, LookupError, TypeError, RecursionError):
            return False
        return True

    def _write(self, data: bytes) -> None:
        with writing(self.path):
            while data:
                data = data[os.write(self._file.fileno(), data) :]


def _is_torn(text: bytes) -> bool:
    """Whether this can be the start of a record. A power cut may leave zeros for the rest."""
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        start = text.rstrip(b"\0")[: len(_OPENING)]
        return _OPENING.startswith(start) and not text.endswith(b"\n")
    return False


@contextmanager
def open_answers(path: Path, *, resume: bool) -> Iterator[AnswerFile]:
    """The file, for this process alone. It is never overwritten."""
    if resume and path.exists() and not path.is_file():
        raise ConfigError(f"cannot resume {path}: it is not a regular file")
    with FileIO(path, "a") as file:
        answers = AnswerFile(path, file)
        if path.is_file():
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(f"another run is writing {path}") from None
            except OSError as error:  # a cluster's file system often has no locks
                warn(f"cannot lock {path} ({error.strerror}): let no other run write to it")
            if resume:
                answers.read_back()
            elif path.stat().st_size:
                raise ConfigError(f"{path} is not empty: give --resume to go on, or remove it")
        yield answers
