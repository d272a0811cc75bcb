"""`hpu-runner bench`."""

from __future__ import annotations

import io
import math
from typing import Any

import click

from hpu_runner.cli.options import config_options, json_option, make_config, sampling_options
from hpu_runner.cli.output import exit_if_failed, printable, write, write_json
from hpu_runner.model_runner.sampling_params import SamplingParams

_BATCH_DEFAULTS = {"batch": 1, "prompt_len": 128, "new_tokens": 128, "repeat": 3}


@click.command()
@click.option("--batch", type=click.IntRange(1), help="Random prompts at once. Default: 1.")
@click.option("--prompt-len", type=click.IntRange(1), help="Tokens in each. Default: 128.")
@click.option(
    "--new-tokens", type=click.IntRange(0), help="Steps after the first token. Default: 128."
)
@click.option(
    "--repeat", type=click.IntRange(1, 1000), help="Timed runs; rates are the best. Default: 3."
)
@click.option("--workload", type=click.File("rb"), help="Replay these requests (JSON Lines).")
@click.option(
    "--request-rate",
    type=float,
    help="The workload's mean arrivals a second. Default: all at once.",
)
@click.option("--chat", is_flag=True, help="Send the workload's prompts as chat messages.")
@json_option
@config_options
@sampling_options
def bench(
    workload: io.BufferedIOBase | None,
    request_rate: float | None,
    chat: bool,
    as_json: bool,
    settings: dict[str, Any],
    sampling: dict[str, Any],
    **sizes: int | None,
) -> None:
    """Measure speed, on random prompts or on a workload.

    Prefill is the time to a batch's first tokens, decode the steps after it. A workload has the
    lines of `generate --input`.
    """
    from hpu_runner.cli.bench_figures import as_table, peak_rss_mb

    config, params = make_config(settings, sampling.get("lora")), SamplingParams(**sampling)
    given = {name: value for name, value in sizes.items() if value is not None}
    if workload is None:
        if request_rate is not None or chat:
            raise click.UsageError("--request-rate and --chat need --workload")
        if params.num_beams > 1 or params.n or "max_tokens" in sampling:
            raise click.UsageError("--n, --num-beams and --max-tokens need --workload")
        from hpu_runner.cli.bench_batch import bench_batch

        figures = bench_batch(config, params, **(_BATCH_DEFAULTS | given))
    else:
        if given:
            flag = next(iter(given)).replace("_", "-")
            raise click.UsageError(f"--{flag} is for random prompts, not for --workload")
        rate = math.inf if request_rate is None else request_rate
        if not rate >= 0.001:
            raise click.UsageError("--request-rate should be at least 0.001")
        from hpu_runner.cli.bench_workload import bench_workload

        figures = bench_workload(config, params, workload, rate=rate, chat=chat)

    figures["peak_rss_mb"] = peak_rss_mb()
    if as_json:
        write_json(figures)
    else:
        write(printable(as_table(figures)))
    if workload is not None:
        exit_if_failed(figures["failed"], figures["requests"])
