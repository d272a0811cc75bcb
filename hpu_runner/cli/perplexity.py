"""`hpu-runner perplexity`."""

from __future__ import annotations

import io
from dataclasses import asdict
from typing import Any

import click

from hpu_runner.cli.options import config_options, json_option, make_config
from hpu_runner.cli.output import write, write_json
from hpu_runner.cli.start import engine_for
from hpu_runner.errors import RequestError

MAX_TEXT_CHARACTERS = 2**24


@click.command()
@click.option(
    "--input", "file", type=click.File("rb"), required=True, help="Text; - is standard input."
)
@click.option("--window", type=int, help="Tokens read at once. Default: max_model_len.")
@click.option(
    "--stride", type=int, help="Tokens from one window to the next. Default: half of one."
)
@json_option
@config_options
def perplexity(
    file: io.BufferedReader,
    window: int | None,
    stride: int | None,
    as_json: bool,
    settings: dict[str, Any],
) -> None:
    """Measure how well a model predicts a text."""
    config, text = make_config(settings), _read_text(file)
    with engine_for("perplexity", config) as engine:
        result = engine.perplexity(text, window=window, stride=stride, progress=True)
    if as_json:
        write_json(asdict(result))
    else:
        write(f"perplexity {result.perplexity:.4f} over {result.tokens} tokens\n")


def _read_text(file: io.BufferedReader) -> str:
    try:
        with io.TextIOWrapper(file, encoding="utf-8-sig") as reader:
            text = reader.read(MAX_TEXT_CHARACTERS + 1)
    except UnicodeDecodeError:
        raise RequestError("the input is not UTF-8 text; save it as UTF-8") from None
    if len(text) > MAX_TEXT_CHARACTERS:
        raise RequestError(f"the input is over {MAX_TEXT_CHARACTERS:,} characters, the limit")
    return text
