"""`--stats FILE`: an engine's counts at the end of a command."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from hpu_runner.cli.output import write_json
from hpu_runner.cli.output_files import STDOUT_NAMES, writing

if TYPE_CHECKING:
    from hpu_runner.engine.engine import Engine

stats_option = click.option(
    "--stats",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the run's counts here, as JSON.",
)


def stats_file(stats: Path | None) -> Path | None:
    """The file that will be written, unless the counts follow the results."""
    return None if stats in STDOUT_NAMES else stats


def write_stats(engine: Engine, stats: Path | None) -> None:
    if file := stats_file(stats):
        with writing(file):
            file.write_text(json.dumps(engine.stats()) + "\n", encoding="utf-8")
    elif stats:
        write_json(engine.stats())
