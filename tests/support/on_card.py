"""Run an Engine on the simulated card, and hold its results against the reference back end."""

import numpy as np

from hpu_runner import Engine, SamplingParams
from hpu_runner.verify.predictions import Prediction, Transcript
from hpu_runner.verify.reference import expect_predictions
from tests.support.checkpoints import MODELS, Tensors, write_json, write_weights

SMALL = {
    "block_size": 8,
    "num_blocks": 48,
    "max_model_len": 96,
    "max_num_seqs": 6,
    "max_num_batched_tokens": 24,
}
# The tiny models' logits reach 16, where bfloat16 steps by 1/8, and activations round as well.
NEAR_TIE = 0.4


def write_variant(name, folder, **config):
    """The tiny checkpoint `name` with other values in its config, and no tokenizer."""
    tensors = Tensors(seed=folder.name)
    write_json(folder / "config.json", MODELS[name](tensors, **config))
    write_weights(tensors, folder, "float32", shards=1)
    return folder


def card_engine(folder, **settings):
    return Engine.from_pretrained(
        folder, backend="sim", **{"strict_shapes": True} | SMALL | settings
    )


def reference_engine(folder, **settings):
    roomy = {"max_num_batched_tokens": 256, "num_blocks": 128, "enable_prefix_caching": False}
    return Engine.from_pretrained(
        folder, backend="reference", dtype="float32", **SMALL | roomy | settings
    )


def runner_of(engine):
    return engine._loop.runner


def spent(runner, action):
    """How far `action()` moves each of the card's counters."""
    before = dict(runner.backend.counters())
    action()
    return {name: total - before[name] for name, total in runner.backend.counters().items()}


def disagreements(reference, prompts, results, loras=None):
    """For each new token, given the same tokens before it: how far its log-probability is from
    the reference's, and how far the reference puts it below its own choice."""
    texts = [prompt + result.token_ids for prompt, result in zip(prompts, results, strict=True)]
    scoring = SamplingParams(max_tokens=1, prompt_logprobs=1)
    scored = reference.generate(
        texts, [scoring.replace(lora=x) for x in loras] if loras else scoring
    )
    errors, gaps = [], []
    for result, truth in zip(results, scored, strict=True):
        assert result.error is truth.error is None
        new = slice(-len(result.token_ids), None)
        expected = np.array(truth.prompt_logprobs[new])
        errors += list(abs(expected - result.logprobs))
        gaps += list([max(top.values()) for top in truth.prompt_top_logprobs[new]] - expected)
    return np.array(errors), np.array(gaps)


def router_ties(engine, prompts, results):
    """For each new token: whether a router of the reference is at a near tie where it is made."""
    transcripts = [
        Transcript(prompt, x.token_ids, list(map(Prediction, x.logprobs, x.top_logprobs)))
        for prompt, x in zip(prompts, results, strict=True)
    ]
    return expect_predictions(engine.config, transcripts)[1].router_ties


def assert_greedy_as_reference(reference, prompts, results):
    errors, gaps = disagreements(reference, prompts, results)
    assert errors.max() < NEAR_TIE
    assert errors.mean() < NEAR_TIE / 8
    assert gaps.max() < NEAR_TIE


def assert_compiled_nothing(engine):
    device = engine.stats()["device"]
    assert device["recipes_in_warmup"] > 0
    assert (device["recipes_after_warmup"], device["cpu_fallbacks"]) == (0, 0)
