"""Where a profile lives on disk: a file per rank, records beside the text, older parts numbered."""

from __future__ import annotations

import logging
import os
from pathlib import Path

_log = logging.getLogger(__name__)


def rank_path(log: Path, rank: int) -> Path:
    return log.with_name(f"{log.stem}.rank{rank}{log.suffix}") if rank else log


def records_path(log: Path) -> Path:
    return log.with_name(f"{log.name}.jsonl")


def older_parts(path: Path) -> list[Path]:
    """What rotation has moved out of `path`, newest first."""
    parts: list[Path] = []
    while (part := _part(path, len(parts) + 1)).is_file():
        parts.append(part)
    return parts


def _part(path: Path, age: int) -> Path:
    return path.with_name(f"{path.name}.{age}")


class RotatingFile:
    """A file of bounded size that takes whole lines. A write that fails loses only its own.

    A logging handler would glue the next line to one that a full disk cut short.
    """

    def __init__(self, path: Path, max_bytes: int, older_files: int) -> None:
        self._path = path
        self._max_bytes = max_bytes
        self._older_files = older_files
        self._file = path.open("ab", buffering=0)
        self._mid_line = self._size() > 0 and not _ends_in_newline(path)
        self._failing = False

    def append(self, lines: bytes) -> None:
        try:
            if self._size() > max(0, self._max_bytes - len(lines)):
                self._rotate()
            self._write(b"\n" + lines if self._mid_line else lines)
        except OSError as error:
            if not self._failing:
                _log.warning("Profile lines are being lost: cannot write %s: %s", self._path, error)
            self._failing = True
        else:
            self._failing = False

    def close(self) -> None:
        self._file.close()

    def _size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def _write(self, lines: bytes) -> None:
        while lines:
            written = self._file.write(lines)
            self._mid_line = not lines.endswith(b"\n", 0, written)
            lines = lines[written:]

    def _rotate(self) -> None:
        if self._path.exists():  # someone may have removed it to free the disk
            kept = [self._path, *older_parts(self._path)][: self._older_files]
            for age in range(len(kept), 0, -1):
                kept[age - 1].replace(_part(self._path, age))
        full, self._file = self._file, self._path.open("ab", buffering=0)
        self._mid_line = False
        full.close()


def _ends_in_newline(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() == b"\n"
