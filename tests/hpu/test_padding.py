"""Padding, leftovers and a neighbour's NaN change nothing."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from hpu_runner import SamplingParams
from tests.support.driving import prompt_of
from tests.support.on_card import SMALL, assert_compiled_nothing, card_engine, runner_of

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
    healthy = card_engine(checkpoint("llama"), enable_prefix_caching=False, enable_overlap=overlap)

    healthy = GREEDY.replace(bad_words_token_ids=[[0], [BROKEN_TOKEN]])
    prompts = [*PROMPTS, [20, BROKEN_TOKEN], [20, 21]]
    params = [healthy] * 4 + [GREEDY.replace(allowed_token_ids=[BROKEN_TOKEN])]
    *neighbours, in_prompt, in_output = engine.generate(prompts, params)

    assert (in_prompt.finish_reason, in_output.finish_reason) == ("error", "error")
    for result, expected in zip(neighbours, healthy.generate(prompts, params)[:3], strict=True):
        assert result.token_ids == expected.token_ids
        assert result.logprobs == pytest.approx(expected.logprobs, abs=0.1)
    assert np.isfinite(cache_of(engine)).all()
