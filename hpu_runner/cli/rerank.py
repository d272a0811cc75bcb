"""`hpu-runner rerank`."""

from __future__ import annotations

import io
from typing import Any

import click

from hpu_runner.cli.options import config_options, json_option, make_config
from hpu_runner.cli.output import exit_if_failed
from hpu_runner.cli.start import engine_for
from hpu_runner.cli.text_lines import answer_texts, input_option, truncate_option


@click.command()
@click.option("--query", required=True, help="What the texts should answer.")
@click.option("--instruction", help="The task, in place of the model's default prompt.")
@input_option()
@truncate_option
@json_option
@config_options
def rerank(
    query: str,
    instruction: str | None,
    file: io.BufferedIOBase,
    truncate: bool,
    as_json: bool,
    settings: dict[str, Any],
) -> None:
    """Score texts against a query, with a reranker."""
    with engine_for("rerank", make_config(settings)) as engine:
        make = engine._pooling.rerank(query, truncate=truncate, instruction=instruction)
        counts = answer_texts(file, engine, make, lambda values: {"score": values[0]}, as_json)
    exit_if_failed(*counts)
