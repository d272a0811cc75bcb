"""`hpu-runner embed`."""

from __future__ import annotations

import io
from typing import Any

import click

from hpu_runner.cli.options import config_options, json_option, make_config
from hpu_runner.cli.output import exit_if_failed
from hpu_runner.cli.start import engine_for
from hpu_runner.cli.text_lines import answer_texts, input_option, truncate_option


@click.command()
@input_option()
@truncate_option
@click.option("--normalize", is_flag=True, help="Scale each vector to unit length.")
@click.option("--prompt-name", help="One of the model's prompts, such as query.")
@json_option
@config_options
def embed(
    file: io.BufferedIOBase,
    truncate: bool,
    normalize: bool,
    prompt_name: str | None,
    as_json: bool,
    settings: dict[str, Any],
) -> None:
    """Turn texts into vectors, with an embedding model.

    Lines in OpenAI's batch format are answered in its format.
    """
    with engine_for("embed", make_config(settings)) as engine:
        make = engine._pooling.embed(
            truncate=truncate, normalize=normalize, prompt_name=prompt_name
        )
        counts = answer_texts(
            file, engine, make, lambda values: {"embedding": values}, as_json, takes_openai=True
        )
    exit_if_failed(*counts)
