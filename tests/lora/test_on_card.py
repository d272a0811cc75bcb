"""Adapters on the simulated card: the reference's results, and what they cost."""

import pytest

from hpu_runner import SamplingParams
from hpu_runner.forward_meta.buckets import plan
from tests.support.driving import make_runner, prompt_of, request, step
from tests.support.on_card import (
    NEAR_TIE,
    SMALL,
    assert_compiled_nothing,
    card_engine,
    disagreements,
    reference_engine,
    spent,
)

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
