"""Every op of the contract, on every back end, against `reference`."""

import functools
import inspect

import pytest

from hpu_runner.ops import registry
from hpu_runner.ops.contract import Backend, BackendOptions
from hpu_runner.ops.cpu import _native
from hpu_runner.ops.sim import backend as sim_backend
from hpu_runner.verify.bench import Bench, limits_for
from hpu_runner.verify.cases import CASES
from hpu_runner.verify.ops import check_op

PRECISIONS = [("float32", None), ("bfloat16", None), ("bfloat16", "int8")]
TARGETS = [
    ("sim", None, "bfloat16", None),
    *(("cpu", path, *precision) for precision in PRECISIONS for path in _native.supported_paths()),
    ("cpu", None, "bfloat16", "int4"),
]
BY_NAME = {case.name: case for case in CASES}


def assert_conforms(case, backend, block_size, dtype, quantization=None):
    made = []

    def create(options):
        made.append(registry.create_backend(backend, options))
        return made[-1]

    options = BackendOptions(limits_for(block_size), dtype, quantization, threads=2)
    check = check_op(case, create, options)
    assert check.status == "passed", check.detail
    assert not any((each.counters() or {}).get("cpu_fallbacks") for each in made)


@pytest.fixture(scope="module")
def vendor():
    return sim_backend.Vendor(sim_backend.Card())


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: "-".join(filter(None, target)))
@pytest.mark.parametrize("name", BY_NAME)
def test_an_op(monkeypatch, vendor, name, target):
    # On a real card all of verify's cases share one process's recipes, so they must not collide.
    monkeypatch.setattr(sim_backend, "Card", lambda: vendor.card)
    monkeypatch.setattr(sim_backend, "Vendor", lambda _: vendor)
    backend, path, *precision = target
    if path:
        monkeypatch.setenv("HPU_RUNNER_CPU_ISA", path)
    assert_conforms(BY_NAME[name], backend, 16, *precision)


@pytest.mark.parametrize("backend", ["sim", "cpu"])
@pytest.mark.parametrize("block_size", [1, 5, 128])
@pytest.mark.parametrize("name", ["grouped heads, rotary", "after a source, position bias"])
def test_attention_at_other_block_sizes(name, block_size, backend):
    assert_conforms(BY_NAME[f"attention: {name}"], backend, block_size, "bfloat16")


def test_the_cases_reach_every_op_of_the_contract():
    names = {name for name, _ in inspect.getmembers(Backend, inspect.isfunction) if name[0] != "_"}
    compute_nothing = {
        "block_bytes",
        "narrow_bytes",
        "takes_fp8",
        "free_memory",
        "synchronize",
        "counters",
        "close",
        "warming_up",
        "beside",
    }
    unused = names - compute_nothing

    def spy(name, method, *arguments, **named):
        unused.discard(name)
        return method(*arguments, **named)

    for case in CASES:
        options = BackendOptions(limits_for(4), "float32", lora=case.lora)
        backend = registry.create_backend("cpu", options)
        for name in names:
            setattr(backend, name, functools.partial(spy, name, getattr(backend, name)))
        assert list(case.run(Bench(backend, padded=False)))
    assert not unused
