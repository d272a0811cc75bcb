"""Starts the engine of a command. The slow imports are here, so that `--help` has none."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from hpu_runner.cli.output_files import check_outputs
from hpu_runner.config import RunnerConfig
from hpu_runner.profiling.files import records_path
from hpu_runner.profiling.flags import Flags

if TYPE_CHECKING:
    from hpu_runner.engine.engine import Engine

_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000


@contextmanager
def engine_for(job: str, config: RunnerConfig, output: Path | None = None) -> Iterator[Engine]:
    """An engine that can do `job`, for a command that will also write to `output`.

    A model that cannot, and an `output` that will not do, are refused before weights are read.
    """
    log = Flags.read(os.environ).log
    check_outputs(
        output,
        also_read=[config.bucket_plan, *_checkpoint_files(config.model)],
        logs=[log, records_path(log)] if log and log.name else [],
    )
    if output is not None:
        output.touch()
    with ExitStack() as stack:
        with _few_collections():
            from hpu_runner.engine.engine import Engine
            from hpu_runner.engine.pooling_intake import require_job
            from hpu_runner.models.checkpoint import Checkpoint

            require_job(Checkpoint.open(config.model), job, config.model)
            engine = stack.enter_context(Engine(config))
        gc.freeze()
        stack.callback(gc.unfreeze)
        yield engine


def _checkpoint_files(model: str) -> list[Path]:
    """The files that are read of a local model."""
    patterns = "*config.json tokenizer.json *_tokens*.json modules.json *.jinja *.safetensors*"
    return [file for pattern in patterns.split() for file in Path(model).glob(pattern)]


@contextmanager
def _few_collections() -> Iterator[None]:
    """Start-up makes many lasting objects, and the collector would scan them over and over."""
    usual = gc.get_threshold()
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
