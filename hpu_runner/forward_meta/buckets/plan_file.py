"""Read a saved bucket plan, and say what is wrong with one that cannot be used."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path

from hpu_runner.errors import ConfigError
from hpu_runner.forward_meta.shapes import Limits
from hpu_runner.validation import Int, Settings


class SavedPlan(Settings):
    _error = ConfigError

    version: Int
    limits: dict[str, Int]
    encoder: dict[Int, list[Int]]
    decoder: dict[Int, list[Int]]
    mixed_rows: list[Int]
    outputs: list[Int]


def read_plan(path: Path, version: int, limits: Limits) -> SavedPlan:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise ConfigError(error.strerror) from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"not JSON ({error})") from None
    if not isinstance(content, dict) or "version" not in content:
        raise ConfigError("not a plan; `hpu-runner buckets --save FILE` writes one")
    if content["version"] != version:
        raise ConfigError(f"it has version {content['version']!r}; this release reads {version}")
    saved = SavedPlan(**content)
    for key, value in dataclasses.asdict(limits).items():
        if saved.limits.get(key) != value:
            raise ConfigError(
                f"it was made for {key} {saved.limits.get(key)}, not {value}; "
                "make a new plan, or run with its limits"
            )
    return saved
