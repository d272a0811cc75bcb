"""From the paths that a user names to their steps."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from hpu_runner.errors import ConfigError
from hpu_runner.profiling.files import older_parts, records_path
from hpu_runner.profiling.record import TEXT_MARK, text_writer
from hpu_runner.profiling.reports.read_records import RECORD_MARK, RecordReader
from hpu_runner.profiling.reports.read_text import STAGE_MARK, TextReader, count_lines
from hpu_runner.profiling.reports.steps import Steps

_CHUNK = 1 << 20  # characters
_WRITER = re.compile(rf" (\d{{1,9}}) *{re.escape(TEXT_MARK)}", re.ASCII)


class _OwnText(NamedTuple):
    """A text log that this runner alone wrote."""

    pids: set[int]
    foreign_lines: int


def read_steps(paths: Sequence[Path]) -> Steps:
    """Each path is a text log or records, and brings the parts that were rotated out of it.

    For a text log that this runner wrote, the records beside it are read, since they say more.
    Only those of its own processes count: the log may have been removed or replaced without them.
    """
    records, text = RecordReader(), TextReader()
    files: list[Path] = []
    seen: set[Path] = set()  # real paths, since `x.log*` names some files twice
    skipped = 0
    for path in paths:
        if path.resolve() in seen:
            continue
        beside, pids = records_path(path.resolve() if path.is_symlink() else path), None
        if beside.is_file() and (own := _own_text(path)) and _has_any(beside, own.pids):
            seen.update(part.resolve() for part in _parts(path))
            skipped += own.foreign_lines
            path, pids = beside, own.pids
        for part in _parts(path):
            if part.resolve() in seen:
                continue
            seen.add(part.resolve())
            files.append(part)
            chunks = _chunks(part)
            first = next(chunks, "")
            for chunk in chain([first], chunks):
                skipped += records.read(chunk, pids) if RECORD_MARK in first else text.read(chunk)
    names = ", ".join(map(str, paths))
    found = [steps for steps in (records.finish(), text.finish()) if steps is not None]
    if len(found) > 1:
        raise ConfigError(f"{names}: some are records and some text logs; give one kind at a time")
    if not found:
        raise ConfigError(
            f"{names}: no serving steps, and {skipped} other lines. Expected the file that "
            "HPU_PROFILE_LOG names, its records, or FastDeploy's hpu_model_runner_profile.log, "
            "as uncompressed UTF-8"
        )
    found[0].files, found[0].skipped_lines = files, skipped
    return found[0]


def _parts(path: Path) -> list[Path]:
    return [*reversed(older_parts(path)), path]


def _chunks(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        while chunk := file.read(_CHUNK):
            yield chunk + file.readline(_CHUNK)


def _own_text(log: Path) -> _OwnText | None:
    """None if FastDeploy's runner, which uses the same name, wrote any of it."""
    pids: set[int] = set()
    latest: set[int] = set()
    foreign = 0
    for chunk in chain.from_iterable(map(_chunks, _parts(log))):
        whole, _, last = chunk.rpartition("\n")
        timed = whole.count(STAGE_MARK)
        # Counting is far quicker than matching, and the writers seldom change.
        if timed > sum(whole.count(text_writer(pid)) for pid in latest):
            writers = _WRITER.findall(whole)
            if timed > len(writers):
                return None
            latest = set(map(int, writers))
            pids |= latest
        foreign += count_lines(whole) - timed + TextReader().read(last)
    return _OwnText(pids, foreign)


def _has_any(records: Path, pids: set[int]) -> bool:
    chunks = chain.from_iterable(map(_chunks, reversed(_parts(records))))
    return any(f'"pid":{pid},' in chunk for chunk in chunks for pid in pids)
