"""Read a saved bucket plan, and say what is wrong with one that cannot be used."""

from __future__ import annotations

import dataclasses
import json
import re
from pathlib import Path

from hpu_runner.errors import ConfigError
from hpu_runner.forward_meta.shapes import Limits
from hpu_runner.validation import Int, Settings


class SavedPlan(Settings):
    """The JSON of a saved plan, checked for its types alone."""

    _error = ConfigError

    version: Int
    limits: dict[str, Int]
    encoder: dict[Int, list[Int]]
    decoder: dict[Int, list[Int]]
    mixed_rows: list[Int]
    outputs: list[Int]
    tiles: dict[str, list[Int]] = {}  # noqa: RUF012  (pydantic copies it)
    shared: list[Int] = []  # noqa: RUF012

    def tiles_by_shape(self) -> dict[tuple[int, int], list[int]]:
        found = {}
        for name, strips in self.tiles.items():
            if not (match := re.fullmatch(r"([0-9]{1,9})x([0-9]{1,9})", name)):
                raise ConfigError(f"a tile is named by segments and queries, as 4x128: {name!r}")
            found[int(match[1]), int(match[2])] = strips
        return found


def read_plan(path: Path, versions: tuple[int, ...], limits: Limits) -> SavedPlan:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise ConfigError(error.strerror) from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"not JSON ({error})") from None
    if not isinstance(content, dict) or "version" not in content:
        raise ConfigError("not a plan; `hpu-runner buckets --save FILE` writes one")
    if content["version"] not in versions:
        known = " and ".join(map(str, versions))
        raise ConfigError(f"it has version {content['version']!r}; this release reads {known}")
    saved = SavedPlan(**content)
    for key, value in dataclasses.asdict(limits).items():
        if saved.limits.get(key) != value:
            raise ConfigError(
                f"it was made for {key} {saved.limits.get(key)}, not {value}; "
                "make a new plan, or run with its limits"
            )
    return saved
