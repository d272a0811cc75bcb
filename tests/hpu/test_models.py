"""Every architecture gives the reference's results on the card, and compiles only in warmup."""

import numpy as np
import pytest

from hpu_runner import SamplingParams
from hpu_runner.forward_meta.buckets.plan import BucketPlan
from hpu_runner.forward_meta.shapes import Limits
from tests.support.driving import prompt_of
from tests.support.on_card import (
    NEAR_TIE,
    assert_compiled_nothing,
    assert_greedy_as_reference,
    card_engine,
    disagreements,
    reference_engine,
    router_ties,
)

# Chunks that start mid-block, a last chunk of one token, and a prefix shared within one step.
PROMPTS = [prompt_of(19), [*prompt_of(17), 5, 6], prompt_of(49, 1), prompt_of(1, 2)]
GREEDY = SamplingParams(max_tokens=8, ignore_eos=True, logprobs=0)
TEXTS = ["a", "The cat sat on the mat.", "Gaudi", "x" * 30, "Padding changes no score."]


@pytest.mark.parametrize(
    "name",
    ["llama", "llama3", "llama-biased", "qwen2", "qwen3", "ernie4_5", "gpt2", "gpt2-untied"],
)
def test_decoders(checkpoint, name):
    engine = card_engine(checkpoint(name), max_num_seqs=4)
    results = engine.generate(PROMPTS, GREEDY)
    assert_greedy_as_reference(reference_engine(checkpoint(name)), PROMPTS, results)
    assert engine.stats()["mixed_steps"] and engine.stats()["prefix_cache_hit_tokens"]
    assert_compiled_nothing(engine)


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_moe-fused", "ernie4_5_moe"])
def test_experts(checkpoint, name):
    engine = card_engine(checkpoint(name), max_num_seqs=4)
    results = engine.generate(PROMPTS, GREEDY.replace(logprobs=20))
    errors, gaps = disagreements(reference_engine(checkpoint(name)), PROMPTS, results)
    # A near tie in the router sends a token to another expert, which is no small change.
    clear = ~router_ties(engine, PROMPTS, results)
    assert clear.mean() > 0.5
    assert max(errors[clear].max(), gaps[clear].max()) < NEAR_TIE
    assert errors[clear].mean() < NEAR_TIE / 8
    assert np.median(errors) < NEAR_TIE / 8
    assert_compiled_nothing(engine)


@pytest.mark.parametrize(("name", "narrow_strips"), [("t5", False), ("t5-gated", True)])
def test_encoder_decoders(checkpoint, tmp_path, name, narrow_strips):
    limits = {"max_model_len": 64, "max_num_seqs": 3, "max_num_batched_tokens": 56}
    path = tmp_path / "plan.json" if narrow_strips else None
    if path:  # so that the rows of one step are spread over several
        BucketPlan(Limits(**limits, block_size=8), {56: (8,)}, {3: (8,)}, (3,), (56,)).save(path)
    engine = card_engine(checkpoint(name), bucket_plan=path, **limits)
    params = [GREEDY.replace(max_tokens=count, logprobs=2) for count in (3, 12, 8, 8)]
    expected = reference_engine(checkpoint(name)).generate(PROMPTS, params)
    for result, truth in zip(engine.generate(PROMPTS, params), expected, strict=True):
        steps = zip(result.token_ids, result.logprobs, truth.top_logprobs, strict=True)
        for token, logprob, top in steps:
            assert logprob == pytest.approx(top[token], abs=NEAR_TIE)
            assert top[token] > max(top.values()) - NEAR_TIE
            if token != next(iter(top)):
                break
    assert engine.stats()["mixed_steps"]
    assert_compiled_nothing(engine)


@pytest.mark.parametrize("name", ["bert", "bert-cls"])
def test_embeddings(checkpoint, name):
    engine = card_engine(checkpoint(name), max_num_batched_tokens=64)
    expected = np.array([e.embedding for e in reference_engine(checkpoint(name)).embed(TEXTS)])
    actual = np.array([e.embedding for e in engine.embed(TEXTS)])
    assert abs(actual - expected).max() < 0.02 * abs(expected).max()
    assert_compiled_nothing(engine)


def test_a_score_is_the_same_alone_and_in_any_bucket(checkpoint):
    folder = checkpoint("bert-rerank")
    engine = card_engine(folder, max_num_batched_tokens=96)
    together = [entry.score for entry in engine.rerank("Who sat?", TEXTS)]
    alone = [engine.rerank("Who sat?", [text])[0].score for text in TEXTS]
    expected = [entry.score for entry in reference_engine(folder).rerank("Who sat?", TEXTS)]
    assert together == pytest.approx(expected, abs=0.1)
    assert together == pytest.approx(alone, abs=0.02)
    assert_compiled_nothing(engine)


def test_beams_and_perplexity(checkpoint):
    engine, reference = card_engine(checkpoint("llama")), reference_engine(checkpoint("llama"))
    beams = SamplingParams(max_tokens=6, num_beams=3, ignore_eos=True, logprobs=0)
    results = engine.generate(PROMPTS[:1], beams)
    assert disagreements(reference, PROMPTS[:1], results)[0].max() < NEAR_TIE
    best = sum(reference.generate(PROMPTS[:1], beams)[0].logprobs)
    assert sum(results[0].logprobs) == pytest.approx(best, abs=NEAR_TIE)

    text = " ".join(TEXTS)
    expected = reference.perplexity(text).perplexity
    assert engine.perplexity(text).perplexity == pytest.approx(expected, rel=0.02)
    assert_compiled_nothing(engine)
