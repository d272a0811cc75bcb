"""`hpu-runner embed`."""

from __future__ import annotations

import io
from functools import partial
from typing import Any

import click

from hpu_runner.cli.options import config_options, json_option
from hpu_runner.cli.text_lines import answer_texts, input_option, truncate_option
from hpu_runner.config import RunnerConfig


@click.command()
@input_option
@truncate_option
@json_option
@config_options
def embed(file: io.BufferedIOBase, truncate: bool, as_json: bool, settings: dict[str, Any]) -> None:
    """Turn texts into vectors, with an embedding model."""
    from hpu_runner.engine.engine import Engine

    with Engine(RunnerConfig(**settings)) as engine:
        answer_texts(file, partial(engine.embed, truncate=truncate), "embedding", as_json)
