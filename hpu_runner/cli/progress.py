"""The progress bar of a command that works through a file."""

from __future__ import annotations

import io
import sys
from typing import TYPE_CHECKING, NoReturn

from hpu_runner.cli.jsonl import estimate_lines

if TYPE_CHECKING:
    from tqdm import tqdm


def progress_bar(
    file: io.BufferedIOBase | None, total: int | None = None, *, to_file: bool = False
) -> tqdm[NoReturn]:
    """Shown after a second, on a terminal, unless the results are scrolling by on it."""
    from tqdm import tqdm

    shown = sys.stderr.isatty() and (to_file or not sys.stdout.isatty())
    if shown and file is not None:
        total = estimate_lines(file)
    return tqdm(total=total, unit="request", delay=1, leave=False, disable=not shown)
