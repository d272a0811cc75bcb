"""`hpu-runner buckets`: show or save the shapes that a Gaudi would compile."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import click

from hpu_runner.cli.options import config_options, json_option
from hpu_runner.cli.output import write, write_json
from hpu_runner.cli.output_files import check_outputs, writing
from hpu_runner.config import RunnerConfig
from hpu_runner.errors import ConfigError
from hpu_runner.forward_meta.shapes import Limits


@click.command()
@click.option(
    "--save",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the plan to this file, for --bucket-plan.",
)
@config_options
@json_option
def buckets(settings: dict[str, Any], save: Path | None, as_json: bool) -> None:
    """Print the shapes that warmup compiles on a Gaudi.

    Needs no card, and of the model only config.json. --max-model-len can stand in for --model.
    """
    from hpu_runner.forward_meta.buckets.plan import BucketPlan
    from hpu_runner.forward_meta.buckets.planner import plan_buckets

    if settings.get("backend") in (None, "auto"):
        settings = settings | {"backend": "hpu"}
    limits, saved = _limits(settings), settings.get("bucket_plan")
    plan = BucketPlan.load(saved, limits) if saved else plan_buckets(limits, os.environ)
    if save:
        check_outputs(save)
        with writing(save):
            plan.save(save)
    if as_json:
        write_json(plan.to_json() | {"buckets": plan.bucket_counts()})
    else:
        write(f"{plan}\n")


def _limits(settings: dict[str, Any]) -> Limits:
    from hpu_runner.model_runner.sizing import limits_of, resolve_config
    from hpu_runner.ops.registry import default_block_size

    if settings.get("model"):
        from hpu_runner.models.config_only import ConfigOnlyCheckpoint

        config = RunnerConfig(**settings)
        return limits_of(
            resolve_config(config, ConfigOnlyCheckpoint.open(config.model, config.revision).info)
        )
    config = RunnerConfig(**settings | {"model": "none"})
    if config.max_model_len is None:
        raise ConfigError("give --model, or --max-model-len")
    return limits_of(
        config.replace(block_size=config.block_size or default_block_size(config.backend))
    )
