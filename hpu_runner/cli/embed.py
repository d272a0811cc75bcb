"""`hpu-runner embed`."""

from __future__ import annotations

import io
from typing import Any

import click

from hpu_runner.cli.options import config_options, json_option, make_config
from hpu_runner.cli.start import engine_for
from hpu_runner.cli.text_lines import answer_texts, input_option, truncate_option


@click.command()
@input_option
@truncate_option
@json_option
@config_options
def embed(file: io.BufferedIOBase, truncate: bool, as_json: bool, settings: dict[str, Any]) -> None:
    """Turn texts into vectors, with an embedding model."""
    with engine_for("embed", make_config(settings)) as engine:
        answer_texts(file, engine, None, truncate=truncate, as_json=as_json)
