"""Starts the engine of a command. The slow imports are here, so that `--help` has none."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from hpu_runner.cli.output import warn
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
    check_files(config, output)
    if output is not None:
        output.touch()
    with ExitStack() as stack:
        with _few_collections():
            from hpu_runner.engine.chat_template import read_own_template
            from hpu_runner.engine.engine import Engine
            from hpu_runner.engine.pooling_intake import require_job
            from hpu_runner.models.checkpoint import Checkpoint

            read_own_template(config.chat_template)
            require_job(Checkpoint.open(config.model, config.revision), job, config.model)
            engine = stack.enter_context(Engine(config))
        gc.freeze()
        stack.callback(gc.unfreeze)
        if sys.stderr.isatty():
            warn(_choices(engine))
        yield engine


def check_files(config: RunnerConfig, output: Path | None) -> None:
    """Refuse to write over anything that a run with this configuration reads."""
    log = Flags.read(os.environ).log
    named = (config.bucket_plan, config.calibration, config.chat_template)
    check_outputs(
        output,
        also_read=[*named, *_checkpoint_files(config.model)],
        logs=[log, records_path(log)] if log and log.name else [],
    )


def _choices(engine: Engine) -> str:
    """What start-up chose, in one line."""
    config, runner = engine.config, engine._loop.runner
    assert config.num_blocks and config.block_size
    device = f" ({runner.backend.description})" if runner.backend.description else ""
    weights = f" with {config.quantization} weights" if config.quantization else ""
    cache = "" if config.kv_cache_dtype == "auto" else f"{config.kv_cache_dtype} "
    tokens = config.num_blocks * config.block_size // len(runner.cache_windows)
    return (
        f"Running on {config.backend}{device} in {config.dtype}{weights}. "
        f"The {cache}KV cache has room for {tokens:,} tokens."
    )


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
