"""`hpu-runner estimate`: whether a model fits on a Gaudi 2, and how fast it would be."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from hpu_runner.cli.options import config_options, json_option, make_config
from hpu_runner.cli.output import printable, write, write_json

_MOST = 10**9


@click.command()
@click.option("--batch", type=click.IntRange(1, _MOST), help="Requests at once. Default: 1.")
@click.option("--prompt-len", type=click.IntRange(1, _MOST), help="Tokens in each. Default: 128.")
@click.option("--new-tokens", type=click.IntRange(0, _MOST), help="To generate. Default: 128.")
@click.option(
    "--cached-len",
    type=click.IntRange(0, _MOST),
    help="Tokens before each prompt that are already in the cache. Default: 0.",
)
@click.option(
    "--figures",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Use what `verify --save-figures` measured on a card, in place of the assumptions.",
)
@json_option
@config_options
def estimate(
    figures: Path | None, as_json: bool, settings: dict[str, Any], **sizes: int | None
) -> None:
    """Calculate memory, warmup and speed on a Gaudi 2.

    Needs no card, and of the model only config.json. The times are calculated, not measured.
    Exits with 0 also when the model does not fit.
    """
    from hpu_runner.estimate import run
    from hpu_runner.ops.sim.figures import load_figures

    given = {name: value for name, value in sizes.items() if value is not None}
    result = run.estimate(make_config(settings), load_figures(figures), **given)
    if as_json:
        write_json(result.to_json())
    else:
        write(printable(f"{result}\n"))
