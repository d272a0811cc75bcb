"""`hpu-runner score`."""

from __future__ import annotations

import io
from functools import partial
from pathlib import Path
from typing import Any

import click

from hpu_runner.cli.options import config_options, json_option, make_config
from hpu_runner.cli.output import exit_if_failed
from hpu_runner.cli.start import engine_for
from hpu_runner.cli.stats import stats_file, stats_option, write_stats
from hpu_runner.cli.text_lines import answer_texts, input_option

_KEYS = ("context", "continuation")


@click.command()
@input_option(_KEYS)
@click.option("--lora", help="The name of an adapter among --lora-modules.")
@stats_option
@json_option
@config_options
def score(
    file: io.BufferedIOBase,
    lora: str | None,
    stats: Path | None,
    as_json: bool,
    settings: dict[str, Any],
) -> None:
    """Say how likely each continuation is after its context."""
    from hpu_runner.engine.scoring import scoring

    def fields(values: tuple[float, bool]) -> dict[str, Any]:
        return dict(zip(("logprob", "greedy"), values, strict=True))

    with engine_for("score", make_config(settings, lora), stats_file(stats)) as engine:
        make = partial(scoring, engine._intake, lora=lora)
        counts = answer_texts(file, engine, make, fields, as_json, keys=_KEYS)
        write_stats(engine, stats)
    exit_if_failed(*counts)
