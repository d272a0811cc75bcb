"""Adapters on the simulated card: the reference's results, and what they cost."""

import functools

import numpy as np
import pytest

from hpu_runner import SamplingParams
from hpu_runner.forward_meta.buckets import plan
from hpu_runner.ops.contract import BackendOptions
from hpu_runner.ops.registry import create_backend
from hpu_runner.verify.bench import limits_for
from hpu_runner.verify.cases import lora as lora_cases
from hpu_runner.verify.ops import check_op
from tests.support.adapters import write_adapter
from tests.support.driving import make_runner, prompt_of, request, step
from tests.support.fp8 import calibrate
from tests.support.on_card import (
    NEAR_TIE,
    SMALL,
    assert_compiled_nothing,
    card_engine,
    disagreements,
    reference_engine,
    spent,
)

LAYERS = 2
GREEDY = SamplingParams(max_tokens=6, ignore_eos=True, logprobs=0)


@pytest.mark.parametrize("name", ["qwen3", "gemma2"])
def test_results_and_no_compilation(adapted, monkeypatch, name):
    monkeypatch.setattr(plan, "_DECODE_CONTEXT", 24)  # so that decode takes several strips
    monkeypatch.setattr(plan, "_DECODE_POSITIONS", 0)
    model, adapters = adapted(name)
    engine = card_engine(model, max_num_seqs=4, max_loras=2, max_lora_rank=17)
    for lora, folder in adapters.items():
        engine.load_lora(lora, folder)
    loras = ["plain", "plain", None, "patterns", "few", "plain"]
    prompts = [prompt_of(length) for length in (19, 18, 49, 1, 70, 30)]
    results = engine.generate(prompts, [GREEDY.replace(lora=lora) for lora in loras])
    assert engine.stats()["mixed_steps"]
    assert_compiled_nothing(engine)

    reference = reference_engine(model, lora_modules=adapters)
    errors, _ = disagreements(reference, prompts, results, loras)
    assert errors.max() < NEAR_TIE and errors.mean() < NEAR_TIE / 8


def test_a_step_waits_once_and_costs_nothing_more_without_an_adapter(adapted):
    model, adapters = adapted("llama")
    settings = SMALL | {"backend": "sim", "dtype": "bfloat16", "max_num_seqs": 2}
    runner = make_runner(model, **settings)
    step(runner, request("a", prompt_of(9), range(4)), a=9)
    without_seats = spent(runner, runner.execute_model)

    runner = make_runner(model, lora_modules=adapters, **settings)
    step(runner, request("a", prompt_of(9), range(4)), a=9)
    assert spent(runner, runner.execute_model) == pytest.approx(without_seats, abs=1e-5)
    step(runner, request("b", prompt_of(5), range(4, 8), lora="plain"), b=5)
    counts = spent(runner, runner.execute_model)
    assert (counts["host_syncs"], counts["h2d_copies"], counts["recipes"]) == (1, 1, 0)
    # Three for each of the four inputs, three for the ops taken apart, and a mask for each width.
    assert counts["launches"] == without_seats["launches"] + LAYERS * (4 * 3 + 3) + 3


@pytest.mark.parametrize("case", lora_cases.CASES[::2], ids=lambda case: case.name)
def test_ops_on_fp8_weights_agree_with_the_reference(case):
    options = BackendOptions(limits_for(8), "bfloat16", quantization="fp8")
    check = check_op(case, functools.partial(create_backend, "sim"), options)
    assert check.status == "passed" and check.figures["mean_error"] > 0.015, check.detail


def test_serving_on_fp8_weights_however_an_update_is_split_between_its_factors(adapted, tmp_path):
    def lopsided(tensors):
        for name in tensors:
            tensors[name] = tensors[name] * np.float32(512 if "lora_A" in name else 1 / 512)

    model, adapters = adapted("llama")
    adapters = {"plain": adapters["plain"]}
    adapters["lopsided"] = write_adapter("plain", model, tmp_path / "lopsided", edit=lopsided)
    assert calibrate(model, tmp_path / "scales.json").exit_code == 0
    fp8 = {"quantization": "fp8", "kv_cache_dtype": "fp8", "calibration": tmp_path / "scales.json"}
    engine = card_engine(model, max_num_seqs=3, lora_modules=adapters, **fp8)
    prompts, loras = [prompt_of(19)] * 3, ["plain", "lopsided", None]
    longer = GREEDY.replace(max_tokens=12)
    results = engine.generate(prompts, [longer.replace(lora=lora) for lora in loras])
    results += engine.generate(prompts[:1], longer)
    assert_compiled_nothing(engine)

    reference = reference_engine(model, lora_modules=adapters)
    for result, lora in zip(results, [*loras, None], strict=True):
        right, wrong = (
            disagreements(reference, prompts[:1], [result], [each])[0].mean()
            for each in (lora, None if lora else "plain")
        )
        assert right < NEAR_TIE < wrong  # 0.23 with an adapter or without, against 5 or more
