"""Faults planted in a back end, in every precision: `verify` has to catch each."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from hpu_runner.ops import registry
from hpu_runner.ops.contract import BackendOptions
from hpu_runner.ops.cpu.backend import CpuBackend
from hpu_runner.ops.sim.backend import SimBackend
from hpu_runner.verify import run
from hpu_runner.verify.bench import limits_for
from hpu_runner.verify.cases import CASES
from hpu_runner.verify.ops import check_op
from tests.support.checkpoints_moe import write_moe
from tests.support.on_card import write_variant

BLOCK = 8
LIMITS = {"block_size": BLOCK, "max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 16}
TARGETS = {
    "float32": {"backend": "cpu", "dtype": "float32"},
    "bfloat16": {"backend": "cpu", "dtype": "bfloat16"},
    "int8": {"backend": "cpu", "dtype": "bfloat16", "quantization": "int8"},
    "sim": {"backend": "sim", "dtype": "bfloat16"},
}
BY_NAME = {case.name: case for case in CASES}


@pytest.fixture(params=TARGETS)
def target(request):
    return TARGETS[request.param]


@pytest.fixture
def plant(monkeypatch, target):
    """`plant(method, change)`: the back end's method gets `change(x)` for its argument x."""
    backend = {"cpu": CpuBackend, "sim": SimBackend}[target["backend"]]

    def planted(method, change):
        right = getattr(backend, method)
        monkeypatch.setattr(backend, method, lambda self, x, **rest: right(self, change(x), **rest))

    return planted


@pytest.fixture
def model_checks(monkeypatch, target):
    """A folder's model checks by name. They get no help from the ops' cases."""
    monkeypatch.setattr(run, "CASES", [])
    monkeypatch.setenv("HPU_WARMUP_BUCKET", "0")

    def checks(folder):
        report = run.verify({"model": folder, "threads": 1, **LIMITS, **target})
        by_name = {check.name: check for check in report.model}
        assert "serving" not in by_name, by_name  # a crash would hide whether results are compared
        return by_name

    return checks


def failed(checks):
    return {name for name, check in checks.items() if check.status != "passed"}


def scale_off(factor, op="attention"):
    return op, lambda spec: replace(spec, scale=spec.scale * factor)


def wrong_rotary_style():
    other = functools.cache(lambda rotary: replace(rotary, interleaved=not rotary.interleaved))
    return "attention", lambda spec: replace(spec, rotary=other(spec.rotary))


def mask_off_by_one():
    """A decode row does not see its first key. Prefill is right."""

    def change(step):
        step.meta.decode.source_lens = step.meta.decode.source_lens + 1
        return step

    return "upload", change


def wrong_expert():
    """The last expert has the first one's weights."""
    return "experts", lambda spec: replace(spec, experts=[*spec.experts[:-1], spec.experts[0]])


def stale_block():
    """Once, a request's third block comes to hold what another request wrote."""
    filled = []

    def change(step):
        if len(filled) == 2:
            step = replace(step, block_copies=np.array([filled], np.int32))
            filled.append(None)
        last_of_block = step.meta.cache_slots.ravel()[step.meta.positions == 3 * BLOCK - 1]
        filled.extend(last_of_block[: max(0, 2 - len(filled))] // BLOCK)
        return step

    return "upload", change


def wrong_from_the_ninth_token():
    """Each request is fed another token than it sampled, once."""
    decoded = {}

    def change(step):
        meta = step.meta
        decoded.update(dict.fromkeys(meta.prefill.slots.tolist(), 0))
        for row, slot in enumerate(meta.decode.slots.tolist(), meta.prefill.num_tokens):
            decoded[slot] += 1
            if decoded[slot] == 9:
                meta.token_ids[row] = (meta.token_ids[row] + 1) % 200
        return step

    return "upload", change


def output_too_large(method, last_matrix, factor):
    def change(spec):
        last = getattr(spec, last_matrix)
        return replace(spec, **{last_matrix: replace(last, weight=last.weight * factor)})

    return method, change


MODEL_FAULTS = {
    "scale 4% up": ("llama", lambda: scale_off(1.04)),
    "scale 4% down": ("qwen3_moe", lambda: scale_off(0.96)),
    "scale 4% up in an encoder": ("bert", lambda: scale_off(1.04)),
    "rotary style": ("llama", wrong_rotary_style),
    "mask": ("llama", mask_off_by_one),
    "expert": ("qwen3_moe", wrong_expert),
    "stale block": ("llama", stale_block),
    "ninth token": ("qwen3_moe", wrong_from_the_ninth_token),
}
OP_FAULTS = {
    "scale 3% up": ("attention: grouped heads, rotary", lambda: scale_off(1.03)),
    "scale 3% down": ("attention: grouped heads, rotary", lambda: scale_off(0.97)),
    "attention 2% too large": (
        "attention: grouped heads, rotary",
        lambda: output_too_large("attention", "output", 1.02),
    ),
    "MLP 2% too large": ("MLP: gated silu", lambda: output_too_large("mlp", "down", 1.02)),
    "norm 1% too large": (
        "RMS norm",
        lambda: ("add_norm", lambda spec: replace(spec, weight=spec.weight * 1.01)),
    ),
}


@pytest.mark.parametrize("name", sorted({name for name, _ in MODEL_FAULTS.values()}))
def test_without_a_fault_the_model_passes(checkpoint, model_checks, name):
    assert not failed(model_checks(checkpoint(name)))


@pytest.mark.parametrize("fault", MODEL_FAULTS)
def test_the_model_check_catches(checkpoint, plant, model_checks, fault):
    name, make = MODEL_FAULTS[fault]
    plant(*make())
    assert failed(model_checks(checkpoint(name)))


@pytest.mark.parametrize("target", [TARGETS["bfloat16"]])
def test_the_scale_of_latent_attention_is_checked_too(tmp_path, plant, model_checks):
    folder = write_moe("deepseek_v3", tmp_path)
    assert not failed(model_checks(folder))
    plant(*scale_off(1.04, "latent_attention"))
    assert model_checks(folder)["attention scale"].status == "failed"


@pytest.mark.parametrize("fault", OP_FAULTS)
def test_an_op_check_catches(target, plant, fault):
    name, make = OP_FAULTS[fault]
    plant(*make())
    options = BackendOptions(limits_for(16), target["dtype"], target.get("quantization"), threads=1)
    create = functools.partial(registry.create_backend, target["backend"])
    check = check_op(BY_NAME[name], create, options)
    assert check.status == "failed"
    assert "tolerance" in check.figures, check.detail


@pytest.mark.parametrize("target", [TARGETS["int8"]], ids=["cpu"])
def test_in_int4_an_op_check_catches_a_result_a_tenth_too_small(plant):
    plant(*output_too_large("mlp", "down", 0.9))
    options = BackendOptions(limits_for(16), "bfloat16", "int4", threads=1)
    create = functools.partial(registry.create_backend, "cpu")
    check = check_op(BY_NAME["MLP: gated silu"], create, options)
    assert check.status == "failed"
    assert "tolerance" in check.figures, check.detail


@pytest.mark.parametrize("target", [TARGETS["int8"]], ids=["int8"])
def test_a_worse_back_end_is_compared_at_as_many_positions(checkpoint, plant, model_checks):
    right = model_checks(checkpoint("llama"))["log-probabilities"]
    plant(*wrong_rotary_style())
    wrong = model_checks(checkpoint("llama"))["log-probabilities"]
    assert wrong.figures["compared"] == right.figures["compared"] > 200


@pytest.mark.parametrize("target", [TARGETS["int8"]], ids=["int8"])
def test_a_router_with_no_choice_to_make_excuses_nothing(tmp_path, model_checks):
    folder = write_variant("qwen3_moe", tmp_path, num_experts=2)
    assert model_checks(folder)["log-probabilities"].figures["router_ties"] == 0


@pytest.mark.parametrize("target", [TARGETS["sim"]], ids=["sim"])
@pytest.mark.parametrize("seed", ["qwen3_moe+7", "ernie4_5_moe+10"])
def test_what_follows_from_a_near_tie_is_no_fault(tmp_path, model_checks, seed):
    """With these weights the card picks other experts, and the tokens that follow move too."""
    (tmp_path / seed).mkdir()
    checks = model_checks(write_variant(seed.partition("+")[0], tmp_path / seed))
    assert not failed(checks)
    assert checks["log-probabilities"].figures["router_ties"] > 0


@pytest.mark.parametrize(
    "target",
    [{"backend": "cpu", "dtype": "float32", "kv_cache_dtype": "int8", "block_size": 16}],
    ids=["int8 cache"],
)
def test_a_narrow_cache_passes_and_hides_no_fault(checkpoint, plant, model_checks):
    options = BackendOptions(limits_for(16), "float32", threads=1, kv_cache_dtype="int8")
    create = functools.partial(registry.create_backend, "cpu")
    for case in CASES:
        if case.name.startswith("attention"):
            check = check_op(case, create, options)
            assert check.status == "passed", (case.name, check.detail)
    for name in ("llama", "t5"):
        assert not failed(model_checks(checkpoint(name)))

    plant(*scale_off(1.04))
    check = check_op(BY_NAME["attention: grouped heads, rotary"], create, options)
    assert check.status == "failed" and "tolerance" in check.figures
    assert failed(model_checks(checkpoint("llama")))
