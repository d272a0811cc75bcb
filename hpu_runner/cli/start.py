"""Starts the engine of a command. The slow imports are here, so that `--help` has none."""

from __future__ import annotations

import gc
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from hpu_runner.config import RunnerConfig

if TYPE_CHECKING:
    from hpu_runner.engine.engine import Engine

_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000


@contextmanager
def engine_for(job: str, config: RunnerConfig) -> Iterator[Engine]:
    """A model that cannot do `job` is refused before its weights are read."""
    with ExitStack() as stack:
        with _few_collections():
            from hpu_runner.engine.engine import Engine
            from hpu_runner.models.checkpoint import Checkpoint

            Checkpoint.open(config.model).info.require(job, config.model)
            engine = stack.enter_context(Engine(config))
        gc.freeze()
        stack.callback(gc.unfreeze)
        # Paddle's own handler, set on import, reports `kill` as a crash and closes nothing.
        before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        stack.callback(signal.signal, signal.SIGTERM, before)
        yield engine


@contextmanager
def _few_collections() -> Iterator[None]:
    """Start-up makes many lasting objects, and the collector would scan them over and over."""
    usual = gc.get_threshold()
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
