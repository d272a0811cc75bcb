"""Sliding windows give their blocks back, and the results keep their bits."""

import random

import pytest

from hpu_runner import ModelRunner, SamplingParams
from hpu_runner.model_runner.retention import Retention
from tests.engine.test_invariance import MAX_LEN, random_request, random_settings
from tests.oracle import expected
from tests.support.adapters import write_adapters
from tests.support.byte_tokenizer import VOCAB_SIZE
from tests.support.checkpoints_dense import write_dense
from tests.support.driving import finish, make_runner, prompt_of, request
from tests.support.windows import poison_free_blocks, pool_of, write_windowed

SCHEDULES = 8
SMALL = {"block_size": 4, "max_model_len": 128, "max_num_batched_tokens": 16}


def greedy(count, **options):
    return SamplingParams(max_tokens=count, ignore_eos=True, logprobs=0, **options)


def with_one_table(folder, prompt, count):
    """The tokens and log-probabilities from a runner that keeps every position."""
    alone = finish(make_runner(folder), request("a", prompt, max_tokens=count, logprobs=0))
    return alone.tokens["a"], [entry.logprob for entry in alone.logprobs["a"]]


def bits_of(result):
    return list(result.token_ids), list(result.logprobs)


@pytest.mark.parametrize(("name", "full_groups"), [("mistral", 0), ("gemma2", 1)])
def test_a_long_generation_holds_and_reads_a_constant_number(
    engine_for, tmp_path, name, full_groups
):
    folder = write_windowed(name, tmp_path, window=9)
    engine = engine_for(folder, **SMALL)
    pool, runner, sliding = pool_of(engine), engine._loop.runner, 1 + full_groups
    assert runner.cache_windows == (None,) * full_groups + (9,) * sliding
    poison_free_blocks(engine)
    for delta in engine.stream([prompt_of(30)], greedy(90)):
        decode = runner.forward_meta.decode
        if len(decode.slots) and not delta.result and (position := decode.context_lens[0]) > 32:
            whole = position // 4 + 1
            assert pool.num_blocks - pool.num_free == 3 * sliding + whole * full_groups
            listed = [len(view.block_list) for view in decode.blocks]
            assert listed == [whole] * full_groups + [3] * sliding
    assert position > 110
    assert bits_of(delta.result) == with_one_table(folder, prompt_of(30), 90)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_request_may_be_longer_than_the_cache(engine_for, tmp_path, overlap):
    folder = write_windowed("mistral", tmp_path, window=9)
    engine = engine_for(folder, num_blocks=3, enable_overlap=overlap, **SMALL)
    poison_free_blocks(engine)
    prompts = [prompt_of(70), prompt_of(50, 1)]
    for prompt, result in zip(prompts, engine.generate(prompts, greedy(20)), strict=True):
        assert bits_of(result) == with_one_table(folder, prompt, 20)


def test_the_full_layers_still_bound_a_request(engine_for, tmp_path):
    engine = engine_for(write_windowed("gemma2", tmp_path, window=9), num_blocks=16, **SMALL)
    fits, too_long = engine.generate([prompt_of(30), prompt_of(41)], greedy(50))
    assert (len(fits.token_ids), fits.finish_reason) == (40 + 1 - 30, "length")
    assert "needs 17 KV blocks of 4, and only 16 exist" in too_long.error


def test_the_default_cache_has_room_for_a_window_and_a_chunk_each(engine_for, tmp_path):
    engine = engine_for(write_windowed("mistral", tmp_path, window=9), max_num_seqs=5, **SMALL)
    assert engine.config.num_blocks == 5 * 7  # 8 + 16 positions, which may start mid-block


@pytest.mark.parametrize("name", ["mistral", "gemma2"])
def test_a_prefix_is_reused_only_where_its_windows_are_still_cached(engine_for, tmp_path, name):
    folder = write_windowed(name, tmp_path, window=9)
    # A chunk beside the window takes every block that the prompt's earlier windows had.
    engine = engine_for(folder, num_blocks=6 if name == "mistral" else 16 + 2 * 6, **SMALL)
    poison_free_blocks(engine)
    text, hits = prompt_of(64), []
    for prompt in (text, [*text, 5], [*text[:20], 5]):
        before = engine.stats()["prefix_cache_hit_tokens"]
        [result] = engine.generate([prompt], greedy(1))
        assert bits_of(result) == with_one_table(folder, prompt, 1)
        hits.append(engine.stats()["prefix_cache_hit_tokens"] - before)
    assert hits == [0, 64, 0]


@pytest.mark.parametrize("overlap", [False, True])
def test_preempted_beams_go_on_as_they_would_have(engine_for, tmp_path, overlap):
    folder = write_windowed("gemma2", tmp_path, window=7)
    prompts, params = [prompt_of(9, 1), prompt_of(18)], [greedy(110), greedy(30, num_beams=2)]
    wanted = engine_for(folder, **SMALL).generate(prompts, params)
    settings = SMALL | {"max_num_batched_tokens": 3, "num_blocks": 36, "enable_overlap": overlap}
    engine = engine_for(folder, **settings)
    poison_free_blocks(engine)
    assert engine.generate(prompts, params) == wanted
    assert engine.stats()["preemptions"]


def test_groups_give_the_tokens_of_transformers(engine_for, tmp_path):
    cases = expected("dense")["gemma3"]
    engine = engine_for(write_dense("gemma3", tmp_path), block_size=4, max_num_batched_tokens=16)
    poison_free_blocks(engine)
    params = [greedy(len(case["tokens"])) for case in cases]
    for case, result in zip(
        cases, engine.generate([c["prompt"] for c in cases], params), strict=True
    ):
        assert bits_of(result) == (case["tokens"], pytest.approx(case["logprobs"], abs=1e-3))


@pytest.mark.parametrize(("name", "window"), [("gemma2", 7), ("mistral", 10), ("gemma2", 1)])
def test_any_schedule_gives_the_bits_of_one_table(engine_for, tmp_path, monkeypatch, name, window):
    rng, folder = random.Random(window), write_windowed(name, tmp_path, window)
    stems = [rng.choices(range(VOCAB_SIZE), k=36) for _ in range(3)]
    requests = [random_request(rng, stems, causal=True) for _ in range(30)]
    requests += [(stem[:21], greedy(12, num_beams=2)) for stem in stems]
    model = {"max_model_len": MAX_LEN, "lora_modules": write_adapters(folder, tmp_path / "loras")}
    with monkeypatch.context() as patch:
        from_config = ModelRunner.from_config
        patch.setattr(ModelRunner, "from_config", lambda config, **_: from_config(config))
        alone = engine_for(folder, **model, enable_prefix_caching=False)
    assert pool_of(alone).retention.windows == (None,)
    wanted = [alone.generate([prompt], params)[0] for prompt, params in requests]

    # With a draft model, one whose every layer has a window would keep all its blocks.
    drafters = [{"speculative_model": folder}] * (name != "mistral")
    seen = set()
    for _ in range(SCHEDULES):
        settings = random_settings(rng, True, drafters, block_sizes=[1, 3, 8, 16])
        windows = (window,) if name == "mistral" else (None, window, window)
        retention = Retention(settings["block_size"], windows)
        blocks = settings["num_blocks"] = retention.blocks_for(MAX_LEN) * rng.choice([1, 1, 2, 4])
        beams_fit = 2 * retention.blocks_for(49, settings["max_num_batched_tokens"]) <= blocks
        possible = [
            i for i, (_, params) in enumerate(requests) if beams_fit or params.num_beams == 1
        ]
        engine = engine_for(folder, **model, **settings)
        engine._intake._compiler = alone._intake._compiler  # or each would start processes
        poison_free_blocks(engine)
        chosen = rng.choices(possible, k=10)
        results = engine.generate(*zip(*(requests[i] for i in chosen), strict=True))
        assert results == [wanted[i] for i in chosen], settings
        seen |= {key for key, count in engine.stats().items() if count}
    assert seen >= {"preemptions", "mixed_steps", "prefix_cache_hit_tokens", "accepted_tokens"}
