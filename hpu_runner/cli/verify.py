"""`hpu-runner verify`: check a back end, and print a report to attach to a bug."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import click

from hpu_runner.cli.options import config_options, json_option
from hpu_runner.cli.output import EXIT_FAILED, printable, write, write_json
from hpu_runner.cli.output_files import check_outputs


@click.command()
@click.option(
    "--save-figures",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Also time the ops of a real card, and write this file for `estimate --figures`.",
)
@config_options
@json_option
def verify(settings: dict[str, Any], save_figures: Path | None, as_json: bool) -> None:
    """Check a back end against the reference.

    Runs every op. With --model, also compares the model's results, and on hpu and sim looks for
    recipes after warmup. Exits with 1 if a check fails.
    """
    from hpu_runner.verify import run

    if save_figures and not save_figures.parent.is_dir():
        raise click.UsageError(f"--save-figures: there is no folder {save_figures.parent}")
    check_outputs(save_figures)
    report = run.verify(settings, save_figures)
    if as_json:
        write_json(report.to_json())
    else:
        write(printable(f"{report}\n"))
    if not report.passed:
        sys.exit(EXIT_FAILED)
