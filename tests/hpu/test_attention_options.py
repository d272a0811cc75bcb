"""Windows, soft caps and sinks on the card, through the engine."""

import random
from dataclasses import replace

import numpy as np
import pytest

from hpu_runner import SamplingParams
from hpu_runner.forward_meta.buckets import plan
from hpu_runner.models.architectures.llama import Llama
from tests.support.on_card import (
    NEAR_TIE,
    assert_compiled_nothing,
    card_engine,
    disagreements,
    reference_engine,
)


@pytest.mark.parametrize("composed", [False, True])
def test_windows_by_layer_agree_with_reference_and_compile_nothing(
    checkpoint, monkeypatch, composed
):
    def attention(self, name, index, plain=Llama.attention):
        spec = plain(self, name, index)
        sinks = np.linspace(-1, 3, spec.num_heads, dtype=np.float32)
        return replace(spec, soft_cap=2.0, sinks=sinks) if composed else spec

    monkeypatch.setattr(Llama, "attention", attention)
    monkeypatch.setattr(Llama, "window", lambda _, index: None if index % 2 else 11)
    # A decode strip is then too short for a batch of the longest requests.
    monkeypatch.setattr(plan, "_DECODE_CONTEXT", 24)
    rng, folder = random.Random(0), checkpoint("llama")
    engine = card_engine(folder)
    lengths = [1, 70, 9, 64, 33, 58, 12, 66, 49, 3]
    prompts = [[rng.randrange(10, 200) for _ in range(length)] for length in lengths]
    params = [SamplingParams(max_tokens=6 + at, logprobs=0) for at in range(len(lengths))]
    results = engine.generate(prompts, params)
    assert disagreements(reference_engine(folder), prompts, results)[0].max() < NEAR_TIE
    assert engine.stats()["mixed_steps"]
    assert_compiled_nothing(engine)
