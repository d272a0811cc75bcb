import json
from contextlib import ExitStack

import pytest

from hpu_runner import Engine
from tests.support.checkpoints import write_checkpoint


@pytest.fixture
def engine_for(checkpoint):
    """`engine_for("llama", **settings)`, or of a folder. After the test, none may hold a block."""
    engines = []
    with ExitStack() as stack:

        def start(name, **settings):
            settings = {"backend": "cpu", "dtype": "float32", "threads": 1, **settings}
            folder = checkpoint(name) if isinstance(name, str) else name
            engines.append(stack.enter_context(Engine.from_pretrained(folder, **settings)))
            return engines[-1]

        yield start
        for engine in engines:
            [scheduler] = engine._loop.scheduler.schedulers
            assert scheduler.num_tasks == 0
            assert scheduler.pool.num_free == scheduler.pool.num_blocks
            assert not engine._loop.runner.not_need_stop()


@pytest.fixture
def amended(tmp_path_factory):
    """`amended("llama", config={...})` is a tiny checkpoint with those keys in config.json."""

    def write(name, **changes):
        folder = write_checkpoint(name, tmp_path_factory.mktemp(name))
        for stem, keys in changes.items():
            path = folder / f"{stem}.json"
            before = json.loads(path.read_bytes()) if path.exists() else {}
            path.write_text(json.dumps(before | keys))
        return folder

    return write
