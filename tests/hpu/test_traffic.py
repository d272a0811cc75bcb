"""Seeded random traffic. HPU_RUNNER_TRAFFIC_STEPS=10000 makes it the long run."""

import os
import random
from unittest.mock import Mock

import numpy as np
import pytest

from hpu_runner import SamplingParams
from hpu_runner.forward_meta.buckets import plan
from tests.support.adapters import write_adapter
from tests.support.constraints import CONSTRAINTS
from tests.support.on_card import (
    NEAR_TIE,
    assert_compiled_nothing,
    card_engine,
    disagreements,
    reference_engine,
    runner_of,
)

STEPS = int(os.environ.get("HPU_RUNNER_TRAFFIC_STEPS", "250"))
OPTIONS = {
    "temperature": lambda rng: rng.uniform(0.1, 2),
    "top_k": lambda rng: rng.randint(1, 300),
    "top_p": lambda rng: rng.uniform(0.05, 1),
    "min_p": lambda rng: rng.uniform(0, 0.5),
    "seed": lambda rng: rng.getrandbits(32),
    "repetition_penalty": lambda rng: rng.uniform(0.8, 1.5),
    "presence_penalty": lambda rng: rng.uniform(-1, 1),
    "frequency_penalty": lambda rng: rng.uniform(-1, 1),
    "logit_bias": lambda rng: dict.fromkeys(tokens(rng, 9), rng.uniform(-5, 5)),
    "allowed_token_ids": lambda rng: tokens(rng, 40),
    "bad_words_token_ids": lambda rng: [tokens(rng, 1), tokens(rng, 2)],
    "stop_token_ids": lambda rng: tokens(rng, 3),
    "min_tokens": lambda rng: 1,
    "prompt_logprobs": lambda rng: rng.randint(0, 5),
}


def tokens(rng, count):
    return [rng.randrange(10, 200) for _ in range(count)]


def random_request(rng, stems):
    prompt = rng.choice(stems)[: rng.choice([0, rng.randint(0, 60)])] + tokens(
        rng, rng.randint(1, 14)
    )
    lengths = {"max_tokens": rng.randint(1, 20)}
    if rng.random() < 0.05:
        return prompt, SamplingParams(**lengths, num_beams=rng.randint(2, 3))
    if len(prompt) % 10 == 0:
        constraint = CONSTRAINTS[prompt[-1] % len(CONSTRAINTS)]
        return prompt, SamplingParams(**lengths, **constraint, temperature=1, seed=0)
    share = rng.choice([0, 0.4])
    options = {name: make(rng) for name, make in OPTIONS.items() if rng.random() < share}
    return prompt, SamplingParams(**lengths, **options, logprobs=rng.choice([None, 0, 7]))


def watch_steps(runner):
    """The card's counters as each step is uploaded, and the most strips that each part took."""
    upload, counters, strips = runner.backend.upload, [], [0, 0]

    def watching(step, **options):
        counters.append(dict(runner.backend.counters()))
        for at, part in enumerate((step.meta.prefill, step.meta.decode)):
            strips[at] = max(strips[at], len(part.blocks[0].tiles))
        upload(step, **options)

    runner.backend.upload = watching
    return counters, strips


@pytest.mark.timeout(300 + STEPS)
@pytest.mark.parametrize("overlap", [False, True])
def test_random_traffic_compiles_nothing_and_waits_once_a_step(
    checkpoint, monkeypatch, tmp_path, overlap
):
    # As at full size, a decode strip is then too short for a batch of the longest requests.
    monkeypatch.setattr(plan, "_DECODE_CONTEXT", 24)
    monkeypatch.setattr(plan, "_DECODE_POSITIONS", 0)
    rng, folder = random.Random(overlap), checkpoint("llama")
    loras = {"plain": write_adapter("plain", folder, tmp_path)} if overlap else {}
    engine = card_engine(folder, num_blocks=20, enable_overlap=overlap, lora_modules=loras)
    reference = reference_engine(folder, lora_modules=loras)
    for lora in loras:  # taking a seat costs copies
        engine.generate([[1]], SamplingParams(max_tokens=1, lora=lora))
        assert_compiled_nothing(engine)
        runner_of(engine)._executor.stats.restart()
    counters, strips = watch_steps(runner_of(engine))
    masked_steps = Mock(wraps=runner_of(engine).forward)
    monkeypatch.setattr(runner_of(engine), "forward", masked_steps)
    for constraint in CONSTRAINTS:  # compiled now, so that no timing changes the steps
        engine.generate([[10]], SamplingParams(max_tokens=1, **constraint))
    stems = [tokens(rng, 60) for _ in range(3)]

    while engine.stats()["steps"] < STEPS:
        prompts, params = zip(*(random_request(rng, stems) for _ in range(24)), strict=True)
        chosen = ["plain" if loras and x.max_tokens % 5 == 0 else None for x in params]
        params = [each.replace(lora=lora) for each, lora in zip(params, chosen, strict=True)]
        results = engine.generate(prompts, params)
        assert [result.error for result in results] == [None] * len(results)
        scored = [each for each in zip(prompts, results, chosen, strict=True) if each[1].logprobs]
        assert disagreements(reference, *zip(*scored, strict=True))[0].max() < NEAR_TIE

    assert_compiled_nothing(engine)
    stats = engine.stats()
    print(stats)
    assert stats["mixed_steps"] and stats["preemptions"] and stats["prefix_cache_hit_tokens"]
    assert min(strips) > 1  # prefill and decode each had more blocks than one strip holds
    assert masked_steps.call_count > len(CONSTRAINTS)
    assert stats["device"]["h2d_copies"] == stats["steps"] + masked_steps.call_count
    assert stats["device"]["host_syncs"] <= stats["steps"]
    # A step with no token to read leaves its wait to the next upload. Only one is saved up.
    excess = np.array([totals["host_syncs"] - at for at, totals in enumerate(counters)])
    assert (excess - np.minimum.accumulate(excess)).max() <= 1
