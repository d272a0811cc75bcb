"""From the paths that a user names to their steps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from hpu_runner.errors import ConfigError
from hpu_runner.profiling.files import older_parts, records_path
from hpu_runner.profiling.record import TEXT_MARK
from hpu_runner.profiling.reports.read_records import RECORD_MARK, RecordReader
from hpu_runner.profiling.reports.read_text import STAGE_MARK, TextReader, count_lines
from hpu_runner.profiling.reports.steps import Steps

_CHUNK = 1 << 20  # characters


def read_steps(paths: Sequence[Path]) -> Steps:
    """Each path is a text log or records, and brings the parts that were rotated out of it.

    For a text log that this runner wrote, the records beside it are read, since they say more.
    """
    records, text = RecordReader(), TextReader()
    files: dict[Path, Path] = {}  # by real path, since `x.log*` names some files twice
    seen: set[Path] = set()
    skipped = 0
    for path in paths:
        if path.resolve() in seen:
            continue
        beside = records_path(path.resolve())
        if beside.is_file() and (foreign := _foreign_lines_if_ours(path, beside)) is not None:
            seen.update(part.resolve() for part in _parts(path))
            skipped += foreign
            path = beside if path.is_symlink() else records_path(path)
        for part in _parts(path):
            if part.resolve() not in seen:
                seen.add(part.resolve())
                files[part.resolve()] = part
                chunks = _chunks(part)
                first = next(chunks, "")
                reader = records if RECORD_MARK in first else text
                skipped += sum(map(reader.read, chain([first], chunks)))
    names = ", ".join(map(str, paths))
    found = [steps for steps in (records.finish(), text.finish()) if steps is not None]
    if len(found) > 1:
        raise ConfigError(f"{names}: some are records and some text logs; give one kind at a time")
    if not found:
        raise ConfigError(
            f"{names}: no serving steps, and {skipped} other lines. Expected the file that "
            "HPU_PROFILE_LOG names, its records, or FastDeploy's hpu_model_runner_profile.log"
        )
    found[0].files, found[0].skipped_lines = list(files.values()), skipped
    return found[0]


def _parts(path: Path) -> list[Path]:
    return [*reversed(older_parts(path)), path]


def _chunks(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        while chunk := file.read(_CHUNK):
            yield chunk + file.readline(_CHUNK)


def _foreign_lines_if_ours(log: Path, records: Path) -> int | None:
    """None unless `records` stand for `log`: FastDeploy's runner writes to the same name."""
    if not any(part.stat().st_size for part in _parts(records)):
        return None
    foreign = 0
    for chunk in chain.from_iterable(map(_chunks, _parts(log))):
        whole, _, last = chunk.rpartition("\n")
        ours = whole.count(STAGE_MARK)
        if ours > whole.count(TEXT_MARK):
            return None
        foreign += count_lines(whole) - ours + TextReader().read(last)
    return foreign
