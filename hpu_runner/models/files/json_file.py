"""Reads a checkpoint's text and JSON files, however an editor saved them."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from hpu_runner.errors import ModelError

_LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise ModelError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`")


def read_bytes(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    refuse_lfs_pointer(path, data)
    return data


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ModelError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def read_json(path: Path) -> Any:
    data = read_bytes(path)
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from None


def read_object(path: Path) -> dict[str, Any]:
    """The file's keys, less those set to null."""
    return without_nulls(read_with_nulls(path))


def read_with_nulls(path: Path) -> dict[str, Any]:
    values = read_json(path)
    if not isinstance(values, dict):
        raise ModelError(f"{path} should hold a JSON object")
    return values


def without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def inside(relative: object, named_by: Path) -> str:
    """A path that the file `named_by` gives, provided that it stays in that file's folder.

    Symbolic links may still lead elsewhere: the hub's cache is made of them.
    """
    if not isinstance(relative, str) or "\0" in relative:
        raise ModelError(f"{named_by} has {relative!r} where a file name should be")
    if Path(relative).is_absolute() or ".." in Path(relative).parts:
        raise ModelError(f"{named_by} points outside its folder, to {relative!r}")
    return relative
