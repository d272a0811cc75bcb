"""Padding, leftovers and a neighbour's NaN change nothing."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from hpu_runner import SamplingParams
from tests.support.driving import prompt_of
from tests.support.on_card import (
    NEAR_TIE,
    SMALL,
    assert_compiled_nothing,
    card_engine,
    disagreements,
    reference_engine,
    runner_of,
)

PROMPTS = [prompt_of(5), prompt_of(30, 1), prompt_of(12, 2)]
GREEDY = SamplingParams(max_tokens=6, ignore_eos=True, logprobs=3)
BROKEN_TOKEN = 3


def cache_of(engine):
    """[layers, 2, blocks, ...], the pad block last."""
    backend = runner_of(engine).backend
    return np.array([[backend.to_host(x) for x in layer[:2]] for layer in backend._cache.layers])


@pytest.mark.parametrize("leftover", [1e30, -1e30])
def test_large_leftovers_change_no_bit(checkpoint, leftover):
    engine = card_engine(checkpoint("llama"), enable_prefix_caching=False)
    expected = engine.generate(PROMPTS, GREEDY)
    runner_of(engine).backend.fill_blocks(range(SMALL["num_blocks"] + 1), leftover)
    assert cache_of(engine) == pytest.approx(leftover, rel=0.01)
    assert engine.generate(PROMPTS, GREEDY) == expected
    assert np.isfinite(cache_of(engine)).all()
    assert_compiled_nothing(engine)


def test_warmup_leaves_no_trace(checkpoint, monkeypatch):
    warm = card_engine(checkpoint("llama"))
    assert not cache_of(warm).any()
    monkeypatch.setenv("HPU_WARMUP_BUCKET", "0")
    cold = card_engine(checkpoint("llama"), strict_shapes=False)
    seeded = GREEDY.replace(temperature=1, seed=1)
    assert warm.generate(PROMPTS, seeded) == cold.generate(PROMPTS, seeded)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_nan_fails_its_own_request_alone(checkpoint, tmp_path, overlap):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "broken")
    weights = load_file(folder / "model.safetensors")
    # Token 0 is what warmup runs and what padding holds, so every dummy row is NaN too.
    weights["model.embed_tokens.weight"][[0, BROKEN_TOKEN]] = np.nan
    save_file(weights, folder / "model.safetensors")
    engine = card_engine(folder, enable_prefix_caching=False, enable_overlap=overlap)
    intact = card_engine(checkpoint("llama"), enable_prefix_caching=False, enable_overlap=overlap)

    healthy = GREEDY.replace(bad_words_token_ids=[[0], [BROKEN_TOKEN]])
    prompts = [*PROMPTS, [20, BROKEN_TOKEN], [20, 21]]
    params = [healthy] * 4 + [GREEDY.replace(allowed_token_ids=[BROKEN_TOKEN])]
    *neighbours, in_prompt, in_output = engine.generate(prompts, params)

    assert (in_prompt.finish_reason, in_output.finish_reason) == ("error", "error")
    for result, expected in zip(neighbours, intact.generate(prompts, params)[:3], strict=True):
        assert result.token_ids == expected.token_ids
        assert result.logprobs == pytest.approx(expected.logprobs, abs=0.1)
    assert np.isfinite(cache_of(engine)).all()


def rewritten(source, folder, change):
    folder = shutil.copytree(source, folder)
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, folder / "model.safetensors")
    return folder


def own_token_overflows(weights):
    """Finite weights, with which one token alone overflows in the first MLP."""
    for name, weight in weights.items():
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):
            weight[:, 0] = 0
        elif name.endswith(("o_proj.weight", "down_proj.weight")):
            weight[0] = 0
    weights["model.embed_tokens.weight"][BROKEN_TOKEN, 0] = 1
    for name in ("gate", "up"):
        weights[f"model.layers.0.mlp.{name}_proj.weight"][:, 0] = 1e25


@pytest.mark.parametrize("settings", [{"enable_overlap": True}, {"tensor_parallel_size": 2}])
def test_a_nan_from_an_overflow_or_another_rank_fails_alone(checkpoint, tmp_path, settings):
    def nan_on_the_first_rank(weights):
        weights["model.embed_tokens.weight"][BROKEN_TOKEN] = np.nan

    change = own_token_overflows if "enable_overlap" in settings else nan_on_the_first_rank
    folder = rewritten(checkpoint("llama"), tmp_path / "broken", change)
    healthy = GREEDY.replace(logit_bias={BROKEN_TOKEN: -100})
    # It comes in a mixed step, then in a decode; the last requests take over the blocks.
    prompts = [*PROMPTS[:2], [20, BROKEN_TOKEN], [20, 21], PROMPTS[2], *PROMPTS]
    params = [healthy] * 3 + [GREEDY.replace(allowed_token_ids=[BROKEN_TOKEN])] + [healthy] * 4
    with card_engine(folder, max_num_seqs=4, num_blocks=12, **settings) as engine:
        results = engine.generate(prompts, params)
        assert_compiled_nothing(engine)
    assert [at for at, result in enumerate(results) if result.error] == [2, 3]
    del prompts[2:4], results[2:4]
    assert disagreements(reference_engine(folder), prompts, results)[0].max() < NEAR_TIE


def test_the_largest_weights_that_run_unguarded_give_no_nan(checkpoint, tmp_path):
    def saturate(weights):
        for weight in weights.values():
            weight[...] = 2.0**13

    engine = card_engine(rewritten(checkpoint("llama"), tmp_path / "largest", saturate))
    assert [result.error for result in engine.generate(PROMPTS, GREEDY)] == [None] * 3
    assert np.isfinite(cache_of(engine)).all()
    assert runner_of(engine).backend._device.stays_finite
