"""`hpu-runner classify`."""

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
@json_option
@config_options
def classify(
    file: io.BufferedIOBase, truncate: bool, as_json: bool, settings: dict[str, Any]
) -> None:
    """Label texts, with a sequence classifier."""
    with engine_for("classify", make_config(settings)) as engine:

        def fields(values: list[float]) -> dict[str, Any]:
            found = engine._classification(values, None)
            return {"label": found.label, "probabilities": found.probabilities}

        counts = answer_texts(
            file, engine, engine._pooling.classify(truncate=truncate), fields, as_json
        )
    exit_if_failed(*counts)
