from contextlib import ExitStack

import pytest

from hpu_runner import Engine


@pytest.fixture
def engine_for(checkpoint):
    """`engine_for("llama", **settings)`. After the test, none of them may hold a block."""
    engines = []
    with ExitStack() as stack:

        def start(name, **settings):
            settings = {"backend": "cpu", "dtype": "float32", "threads": 1, **settings}
            engines.append(
                stack.enter_context(Engine.from_pretrained(checkpoint(name), **settings))
            )
            return engines[-1]

        yield start
        for engine in engines:
            scheduler = engine._loop.scheduler
            assert scheduler.num_jobs == 0
            assert scheduler.pool.num_free == scheduler.pool.num_blocks
            assert not engine._loop.runner.not_need_stop()
