"""The figures that both kinds of `bench` report, and their table."""

from __future__ import annotations

import re
import resource
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hpu_runner.config import RunnerConfig


def setup_of(used: RunnerConfig) -> dict[str, Any]:
    """What the figures were measured with. `threads` is each rank's, and only `cpu` has any."""
    return used.model_dump(include={"model", "backend", "dtype", "quantization", "threads"})


def percentiles_ms(seconds: Sequence[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    ms = 1000 * np.array(seconds)
    return {
        "mean": float(ms.mean()),
        **{f"p{p}": float(np.percentile(ms, p)) for p in (50, 90, 99)},
    }


def peak_rss_mb() -> float:
    status = Path("/proc/self/status")
    # On Linux, getrusage's peak would include that of the process that started this one.
    if status.exists() and (found := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return int(found[1]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # in bytes, on macOS


def as_table(figures: dict[str, Any]) -> str:
    shown = {name: value for name, value in figures.items() if value is not None}
    width = max(map(len, shown))
    return "".join(f"{name:<{width}}  {_cell(value)}\n" for name, value in shown.items())


def _cell(value: object) -> str:
    if isinstance(value, dict):
        return "  ".join(f"{name} {_cell(item)}" for name, item in value.items())
    if isinstance(value, float):
        return f"{value:,.1f}" if value >= 10 else f"{value:.3f}"
    return str(value)
