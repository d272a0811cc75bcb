"""Where a step's time goes. Environment variables switch recording on; this reads the result."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

__all__ = ["report"]


def report(*logs: str | os.PathLike[str]) -> dict[str, Any]:
    """What `hpu-runner profile report --json` prints for these files."""
    from hpu_runner.profiling.reports.findings import full_report
    from hpu_runner.profiling.reports.read import read_steps

    return full_report(read_steps([Path(log) for log in logs]))
