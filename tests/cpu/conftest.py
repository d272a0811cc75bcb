import numpy as np
import pytest

from hpu_runner.forward_meta.shapes import Limits
from hpu_runner.ops import cpu
from hpu_runner.ops.contract import BackendOptions
from hpu_runner.ops.cpu import _native


@pytest.fixture(params=_native.supported_paths())
def every_path(request, monkeypatch):
    monkeypatch.setenv("HPU_RUNNER_CPU_ISA", request.param)


@pytest.fixture
def make():
    """`make(width)` is a back end with float32, bfloat16, int8 or int4 weights."""

    def backend(width="float32", *, threads=2, block_size=16, cache="auto"):
        dtype, quantization = ("bfloat16", width) if "int" in width else (width, None)
        limits = Limits(1024, 16, 512, block_size)
        return cpu.create(
            BackendOptions(limits, dtype, quantization, threads, kv_cache_dtype=cache)
        )

    return backend


@pytest.fixture
def rng():
    return np.random.default_rng(0)
