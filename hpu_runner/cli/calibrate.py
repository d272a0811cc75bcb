"""`hpu-runner calibrate`: measure what FP8's scales are made from."""

from __future__ import annotations

import io
from pathlib import Path
from typing import Any

import click

from hpu_runner.cli.jsonl import Line, read_jsonl
from hpu_runner.cli.options import config_options, json_option, make_config, sampling_options
from hpu_runner.cli.output import exit_if_failed, printable, write, write_json
from hpu_runner.cli.output_files import writing
from hpu_runner.cli.progress import progress_bar
from hpu_runner.cli.request_lines import REQUEST_KEYS, to_request
from hpu_runner.cli.start import check_files, engine_for
from hpu_runner.errors import RequestError
from hpu_runner.model_runner.sampling_params import SamplingParams


@click.command()
@click.option(
    "--input",
    "file",
    required=True,
    type=click.File("rb"),
    help="Requests as for generate; - is standard input.",
)
@click.option(
    "--save",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the scales here, for --calibration.",
)
@click.option("--chat", is_flag=True, help="Send each text prompt as a user's chat message.")
@json_option
@config_options
@sampling_options
def calibrate(
    file: io.BufferedIOBase,
    save: Path,
    chat: bool,
    as_json: bool,
    settings: dict[str, Any],
    sampling: dict[str, Any],
) -> None:
    """Measure a model's scales for fp8.

    Runs the requests on any back end, with no card if need be. The settings for fp8 and for
    speculation are left out, so the config file that will serve the model can be given here too.
    """
    from hpu_runner.engine.calibrating import Calibrating

    calibrating = Calibrating(make_config(settings, sampling.get("lora")))
    check_files(calibrating.config, save)
    if not save.parent.is_dir():
        raise click.UsageError(f"--save: {save.parent} is no folder")
    flags, lines, requests = SamplingParams(**sampling), list[Line](), []
    read = [*filter(None, read_jsonl(file, REQUEST_KEYS))]
    for line in read:
        try:
            requests.append(to_request(line, flags, chat, loras=calibrating.config.lora_modules))
            lines.append(line)
        except RequestError as error:
            line.report(error.reason)
    if not requests:
        raise RequestError("the input has no request to calibrate with")

    ran, (prompts, params) = 0, zip(*requests, strict=True)
    with calibrating, engine_for("generate", calibrating.config) as engine:
        with progress_bar(None, len(lines)) as bar:
            for delta in engine.stream(prompts, params, partial=False):
                bar.update()
                if delta.result and delta.result.error:
                    lines[delta.index].report(delta.result.error)
                else:
                    ran += 1
        tokens = engine.stats()["scheduled_tokens"]
    if not ran:
        raise RequestError("no request ran, so nothing was measured")
    with writing(save):
        save.write_text(calibrating.result().to_json(), encoding="utf-8")
    if as_json:
        write_json({"calibration": str(save), "requests": ran, "tokens": tokens})
    else:
        write(printable(f"Measured {tokens:,} tokens of {ran:,} requests, and saved {save}\n"))
    exit_if_failed(len(read) - ran, len(read))
