"""Tiny models with sliding windows, and an engine whose unused blocks hold NaN."""

import json
from functools import partial

from tests.support.byte_tokenizer import write_tokenizer
from tests.support.checkpoints import write_json
from tests.support.checkpoints_dense import write_dense


def write_windowed(name, folder, window, **config):
    """In "gemma2" the middle one of three layers has no window. In "mistral" both have it."""
    path = write_dense(name, folder, **config) / "config.json"
    write_json(path, json.loads(path.read_bytes()) | {"sliding_window": window})
    write_tokenizer(folder, "llama")
    return folder


def pool_of(engine):
    [scheduler] = engine._loop.scheduler.schedulers
    return scheduler.pool


def poison_free_blocks(engine):
    """Before each step, fill with NaN the blocks that were given up or have changed hands."""
    pool, runner, taken = pool_of(engine), engine._loop.runner, []
    allocate = pool.allocate

    def allocate_and_note():
        taken.append(allocate())
        return taken[-1]

    def poison_and(launch, batch):
        runner.backend.fill_blocks([*taken, *pool._empty], float("nan"))
        taken.clear()
        return launch(batch)

    pool.allocate = allocate_and_note
    runner.submit = partial(poison_and, runner.submit)
    runner.forward = partial(poison_and, runner.forward)
