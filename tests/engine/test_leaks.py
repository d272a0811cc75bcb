import gc
import sys

import pytest

from hpu_runner import Engine, SamplingParams


def live_objects():
    gc.collect()
    sys._clear_type_cache()  # it holds the last few thousand attribute names
    return sys.getallocatedblocks()


@pytest.mark.parametrize("backend", ["reference", "cpu", "sim"])
def test_steps_leave_nothing_behind(checkpoint, backend):
    limits = {"max_num_seqs": 2, "max_model_len": 128, "max_num_batched_tokens": 32}
    engine = Engine.from_pretrained(checkpoint("llama"), backend=backend, num_blocks=16, **limits)

    def serve():
        """Short requests, so that the shapes change from one step to the next."""
        params = [SamplingParams(max_tokens=1 + i % 3, ignore_eos=True) for i in range(100)]
        engine.generate([[7] * (1 + i % 5) for i in range(100)], params)
        return engine.stats()["steps"], live_objects()

    serve()
    (steps, objects), (more_steps, more_objects) = serve(), serve()
    assert more_objects - objects < (more_steps - steps) / 2
