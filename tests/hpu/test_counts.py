"""Launches, waits, copies and recipes, as the simulated card counts them."""

import logging

import pytest

from hpu_runner import DeviceError, ModelForwardBatch, SamplingParams
from hpu_runner.forward_meta.buckets.plan import BucketPlan
from hpu_runner.forward_meta.shapes import Limits
from tests.support.driving import finish, make_runner, prompt_of, request, step, tokens_of
from tests.support.on_card import (
    SMALL,
    assert_compiled_nothing,
    assert_greedy_as_reference,
    card_engine,
    reference_engine,
    runner_of,
    spent,
    write_variant,
)

GREEDY = SamplingParams(max_tokens=4, ignore_eos=True, logprobs=0)


def card_runner(folder, **settings):
    return make_runner(folder, **SMALL | {"backend": "sim", "dtype": "bfloat16"} | settings)


def launches_by_kind(folder, layers):
    runner = card_runner(write_variant("llama", folder, num_hidden_layers=layers), max_num_seqs=2)
    a, b = request("a", prompt_of(9), range(4)), request("b", prompt_of(5), range(4, 8))
    steps = {
        "fresh": lambda: step(runner, a, a=4),
        "prefill": lambda: step(runner, a=5),
        "decode": lambda: step(runner, a=1),
        "mixed": lambda: step(runner, b, a=1, b=5),
    }
    return {kind: spent(runner, action)["launches"] for kind, action in steps.items()}


def test_launches_of_each_kind_of_step(tmp_path):
    one, three = launches_by_kind(tmp_path / "1", 1), launches_by_kind(tmp_path / "3", 3)
    shared = 2 + 1  # two norms, the MLP
    fresh = 3  # QKV, cache write, SDPA; with context, a cache read too
    per_layer = {"fresh": fresh, "prefill": fresh + 1, "decode": 1, "mixed": fresh + 2}
    assert {kind: (three[kind] - one[kind]) / 2 - shared for kind in one} == per_layer
    # Embedding and last norm 2; gather 1, head 2, greedy sampler 6; rotary rows and masks 1 to 3.
    once = {"fresh": 2 + 1, "prefill": 11 + 2, "decode": 11 + 3, "mixed": 11 + 4}
    assert {kind: one[kind] - shared - per_layer[kind] for kind in one} == once


@pytest.mark.parametrize("sync_mode", [False, True])
def test_sync_mode_adds_waits_and_nothing_else_does(checkpoint, monkeypatch, tmp_path, sync_mode):
    monkeypatch.setenv("HPU_PROFILE_LOG", str(tmp_path / "profile.log"))
    monkeypatch.setenv("HPU_PERF_BREAKDOWN_SYNC_MODE", str(int(sync_mode)))
    runner = card_runner(checkpoint("llama"), max_num_seqs=2)
    step(runner, request("a", prompt_of(9)), a=9)
    counts = spent(runner, runner.execute_model)
    runner.close()
    # The four stages that launch something: model, gather, head, sampler.
    assert counts["host_syncs"] == (4 if sync_mode else 1)
    assert (counts["h2d_copies"], counts["d2h_copies"], counts["recipes"]) == (1, 1, 0)


def test_nothing_waits_between_two_overlapped_steps(checkpoint):
    runner = card_runner(checkpoint("llama"))
    expected = finish(runner, request("a", prompt_of(9))).tokens["a"]

    joining = ModelForwardBatch(
        new_requests=[request("a", prompt_of(9))], num_scheduled_tokens={"a": 9}
    )
    pending, tokens = [runner.submit(joining)], []
    for _ in expected[1:]:
        counts = spent(runner, lambda: pending.append(runner.submit()))
        assert (counts["host_syncs"], counts["d2h_copies"], counts["recipes"]) == (0, 0, 0)
        tokens += tokens_of(pending.pop(0).result())["a"]
    assert tokens + tokens_of(pending.pop().result())["a"] == expected


def test_a_growing_history_compiles_nothing(checkpoint):
    engine = card_engine(checkpoint("llama"), max_num_seqs=2)
    params = SamplingParams(max_tokens=40, ignore_eos=True, repetition_penalty=1.1)
    assert len(engine.generate([prompt_of(5)], params)[0].token_ids) == 40
    assert_compiled_nothing(engine)


def test_context_far_beyond_the_token_budget(checkpoint):
    folder, limits = checkpoint("llama"), {"max_model_len": 128, "max_num_seqs": 2}
    engine = card_engine(folder, max_num_batched_tokens=16, **limits)
    prompts = [prompt_of(100), prompt_of(40) + prompt_of(30, 1)]
    results = [engine.generate([prompt], GREEDY)[0] for prompt in prompts]
    assert engine.stats()["prefix_cache_hit_tokens"] == 40
    assert_greedy_as_reference(reference_engine(folder, **limits), prompts, results)
    assert_compiled_nothing(engine)


def test_block_lists_longer_than_the_cache_and_than_any_strip(checkpoint, tmp_path):
    limits = {"max_model_len": 256, "max_num_seqs": 16, "max_num_batched_tokens": 64}
    plan = BucketPlan(Limits(**limits, block_size=8), {64: (32,)}, {16: (32,)}, (16,), (64,))
    plan.save(tmp_path / "plan.json")
    prompts = [prompt_of(160) + prompt_of(2, seed) for seed in range(16)]
    reference = reference_engine(checkpoint("llama"), max_model_len=256, enable_prefix_caching=True)
    for saved in (None, tmp_path / "plan.json"):
        engine = card_engine(checkpoint("llama"), num_blocks=40, bucket_plan=saved, **limits)
        results = engine.generate(prompts, GREEDY)
        assert_greedy_as_reference(reference, prompts[::5], results[::5])
        assert_compiled_nothing(engine)
    assert len(runner_of(engine).forward_meta.decode.blocks[0].block_list) > 10 * 32


def test_a_missed_shape_is_logged_once_or_is_an_error(checkpoint, monkeypatch, caplog):
    monkeypatch.setenv("HPU_WARMUP_MODEL_LEN", "8")
    monkeypatch.setenv("CONTEXT_BLOCK_STEP_PREFILL", "6")
    lenient, strict = (
        card_runner(checkpoint("llama"), max_num_seqs=1, strict_shapes=flag)
        for flag in (False, True)
    )
    with caplog.at_level(logging.WARNING, "hpu_runner"):
        finish(lenient, request("short", prompt_of(4), max_tokens=4))
        assert not caplog.messages
        for name in "ab":
            finish(lenient, request(name, prompt_of(72), range(12), max_tokens=1))
    assert len(caplog.messages) == lenient.missed_shapes == 1
    assert "queries=24, strip=12" in caplog.messages[0]
    assert lenient.stats()["device"]["recipes_after_warmup"] > 0

    with pytest.raises(DeviceError, match="warmup missed"):
        finish(strict, request("a", prompt_of(72), range(12), max_tokens=1))
