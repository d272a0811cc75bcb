"""`hpu-runner rerank`."""

from __future__ import annotations

import io
from typing import Any

import click

from hpu_runner.cli.options import config_options, json_option, make_config
from hpu_runner.cli.start import engine_for
from hpu_runner.cli.text_lines import answer_texts, input_option, truncate_option


@click.command()
@click.option("--query", required=True, help="What the texts should answer.")
@input_option
@truncate_option
@json_option
@config_options
def rerank(
    query: str, file: io.BufferedIOBase, truncate: bool, as_json: bool, settings: dict[str, Any]
) -> None:
    """Score texts against a query, with a cross-encoder."""
    with engine_for("rerank", make_config(settings)) as engine:
        answer_texts(file, engine, query, truncate=truncate, as_json=as_json)
