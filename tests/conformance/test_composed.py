"""The large ops as compositions of small ones, on back ends that would otherwise fuse them."""

from dataclasses import dataclass

import numpy as np
import pytest

from hpu_runner import ModelRunner
from hpu_runner.ops import registry
from hpu_runner.ops.composed import ComposingBackend
from hpu_runner.ops.contract import BackendOptions
from hpu_runner.ops.cpu.backend import CpuBackend
from hpu_runner.ops.formats import Scales
from hpu_runner.ops.hpu.backend import HpuBackend
from hpu_runner.ops.specs import MlpSpec, Projection
from hpu_runner.verify.bench import Bench, limits_for
from hpu_runner.verify.cases import CASES
from hpu_runner.verify.ops import check_op
from tests.support.against_oracle import config_for, generate

LARGE = {c.name: c for c in CASES if c.name.startswith(("attention", "MLP", "experts", "mix"))}


def fuse_nothing(monkeypatch):
    for backend in (CpuBackend, HpuBackend):
        for name in ("attention", "cache_writer", "mlp", "mix_experts", "experts"):
            monkeypatch.setattr(backend, name, getattr(ComposingBackend, name))
    monkeypatch.setattr(ComposingBackend, "_fuses", lambda *_: False)


def create(name, dtype="bfloat16"):
    return registry.create_backend(name, BackendOptions(limits_for(16), dtype, threads=2))


@pytest.mark.parametrize(("backend", "dtype"), [("cpu", "float32"), ("sim", "bfloat16")])
@pytest.mark.parametrize("name", LARGE)
def test_a_composed_op_conforms(monkeypatch, name, backend, dtype):
    fuse_nothing(monkeypatch)
    made = []

    def make(_):
        made.append(create(backend, dtype))
        return made[-1]

    check = check_op(LARGE[name], make, BackendOptions(limits_for(16), dtype, threads=2))
    assert check.status == "passed", check.detail
    assert not any((each.counters() or {}).get("cpu_fallbacks") for each in made)


def served(folder, backend, **settings):
    runner = ModelRunner.from_config(config_for(str(folder), backend, **settings))
    before = runner.backend.counters()
    cases = [{"prompt": list(range(4, 4 + n)), "tokens": [0] * 6} for n in (37, 3)]
    transcript, after = generate(runner, cases), runner.backend.counters()
    runner.close()
    return transcript, before, after


@pytest.mark.parametrize("model", ["qwen3", "ernie4_5", "gpt2", "t5-gated"])
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_composed_model_replays_to_the_same_bits(checkpoint, monkeypatch, model, quantization):
    fused = served(checkpoint(model), "cpu", quantization=quantization)[0]
    fuse_nothing(monkeypatch)
    composed = served(checkpoint(model), "cpu", quantization=quantization)[0]
    assert (composed.tokens, composed.logprobs) == (fused.tokens, fused.logprobs)


def test_composed_experts_replay_to_the_same_tokens(checkpoint, monkeypatch):
    """Weighing and adding round twice, where the fused op rounds once."""
    fused = served(checkpoint("ernie4_5_moe"), "cpu")[0]
    fuse_nothing(monkeypatch)
    composed = served(checkpoint("ernie4_5_moe"), "cpu")[0]
    assert composed.tokens == fused.tokens
    got, wanted = ([entry.logprob for entry in t.logprobs["0"]] for t in (composed, fused))
    np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_a_composed_model_compiles_nothing_after_warmup(checkpoint, monkeypatch):
    fuse_nothing(monkeypatch)
    limits = {"max_model_len": 48, "max_num_batched_tokens": 48, "max_num_seqs": 2}
    _, before, after = served(checkpoint("qwen3_moe"), "sim", dtype="bfloat16", **limits)
    assert after["launches"] > before["launches"]
    assert (after["recipes"], after["cpu_fallbacks"]) == (before["recipes"], 0)


@dataclass(frozen=True)
class Novel(Projection):
    novelty: float | None = None


@pytest.mark.parametrize("name", ["cpu", "sim"])
@pytest.mark.parametrize(("novelty", "linears"), [(None, 0), (0.0, 3)])
def test_an_option_that_a_back_end_does_not_list_is_composed(monkeypatch, name, novelty, linears):
    backend, made = create(name), []
    monkeypatch.setattr(backend, "linear", made.append)
    square = Bench(backend, padded=False).projection(64, 64)
    backend.mlp(MlpSpec(square, square, Novel(square.weight, novelty=novelty)))
    assert len(made) == linears


@pytest.mark.parametrize("name", ["reference", "cpu", "sim"])
@pytest.mark.parametrize("case", ["head", "MLP: gated silu", "attention: no rotary, biases"])
def test_a_packed_format_gives_the_results_of_its_floats(monkeypatch, name, case):
    dtype = "float32" if name == "cpu" else "bfloat16"  # or it would round activations to int8

    def results(packed):
        def projection(bench, outputs, inputs, **_):
            levels = bench.random.integers(0, 16, (outputs, inputs), np.uint8)
            scales = np.float32(2.0) ** bench.random.integers(-7, -5, (outputs, 1), np.int8)
            if not packed:
                return Projection((np.float32(levels) - 8) * scales)
            eights = np.full((outputs, 1), 8, np.int8)
            return Projection(levels, None, Scales(scales, np.zeros(inputs, np.int32), eights))

        monkeypatch.setattr(Bench, "projection", projection)
        [run] = (each.run for each in CASES if each.name == case)
        return [values for _, values in run(Bench(create(name, dtype), padded=False))]

    for got, wanted in zip(results(packed=True), results(packed=False), strict=True):
        np.testing.assert_array_equal(got, wanted)
