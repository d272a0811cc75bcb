import gc
import itertools
import random
import signal

import numpy as np
import pytest

from hpu_runner import ConfigError, Engine, ModelRunner, RequestError, RunnerError, SamplingParams
from hpu_runner.text.tokenizer import Tokenizer
from tests.support.byte_tokenizer import END, START, VOCAB_SIZE


def tokens(count, seed=0):
    return random.Random(seed).choices(range(4, VOCAB_SIZE), k=count)


def exactly(count, **options):
    return SamplingParams(max_tokens=count, ignore_eos=True, logprobs=0, **options)


@pytest.fixture
def alone(engine_for):
    engine = engine_for("llama", enable_prefix_caching=False)
    return lambda prompts, params: [engine.generate([prompt], params)[0] for prompt in prompts]


@pytest.fixture
def tokenizer(checkpoint):
    return Tokenizer.find(checkpoint("llama"))


def test_text_ids_and_messages_are_three_spellings_of_a_prompt(engine_for, tokenizer):
    text = "<|start|>user\nhi 你<|end|>\n<|start|>assistant\n"
    ids = tokenizer.encode(text)
    assert ids[0] == START
    prompts = [text, ids, np.array(ids), [{"role": "user", "content": "hi 你"}]]
    first, *others = engine_for("llama").generate(prompts, exactly(8))
    assert others == [first] * 3
    assert (first.text, first.finish_reason) == (tokenizer.decode(first.token_ids), "length")


def test_a_last_chunk_of_one_token(engine_for, alone):
    prompts = [tokens(2), tokens(9, 1), tokens(17, 2)]
    for budget in (8, 9):
        engine = engine_for("llama", max_num_batched_tokens=budget)
        assert engine.generate(prompts, exactly(12)) == alone(prompts, exactly(12))
        assert engine.stats()["mixed_steps"]


@pytest.mark.parametrize("overlap", [False, True])
def test_preempted_requests_resume_where_they_were(engine_for, alone, overlap):
    settings = {"block_size": 4, "num_blocks": 16, "max_num_batched_tokens": 8}
    engine = engine_for("llama", **settings, enable_overlap=overlap, enable_prefix_caching=False)
    prompts = [tokens(3, seed) for seed in range(4)]
    assert engine.generate(prompts, exactly(40)) == alone(prompts, exactly(40))
    assert engine.stats()["preemptions"] >= 3


def test_a_seed_among_strangers(engine_for, alone):
    engine, seeded = engine_for("llama"), exactly(20, temperature=0.8, seed=42)
    [expected] = alone([tokens(5)], seeded)
    for seed in (7, None):
        stranger, result = engine.generate([tokens(5)] * 2, [seeded.replace(seed=seed), seeded])
        assert result == expected
        assert stranger.token_ids != expected.token_ids


def test_prompts_share_a_prefix_within_a_step_and_across_calls(engine_for):
    engine, stem = engine_for("llama", block_size=8), tokens(20)
    engine.generate([[*stem, 5], [*stem, 6]], exactly(1))
    assert engine.stats() | {"steps": 1, "prefix_cache_hit_tokens": 16} == engine.stats()
    engine.generate([stem[:16]], exactly(1))  # its last token has to run, so one block is a hit
    assert engine.stats()["prefix_cache_hit_tokens"] == 16 + 8
    assert engine.stats()["scheduled_tokens"] == 21 + 5 + 8


def test_at_max_model_len(engine_for, alone):
    prompts = [tokens(31), tokens(32), tokens(33), tokens(3)]
    fits, full, over, short = engine_for("llama", max_model_len=32).generate(prompts, exactly(5))
    assert (len(fits.token_ids), fits.finish_reason) == (1, "length")
    assert "no room for a new token" in full.error
    assert "33 tokens is too long" in over.error
    assert [short] == alone(prompts[3:], exactly(5))


@pytest.mark.parametrize("overlap", [False, True])
def test_a_prompt_that_can_never_fit_is_refused_and_a_short_one_fills_the_cache(
    engine_for, overlap
):
    engine = engine_for("llama", block_size=8, num_blocks=4, enable_overlap=overlap)
    long, short = engine.generate([tokens(40), tokens(5)], exactly(100))
    assert "needs 5 KV blocks" in long.error and "only 4" in long.error
    assert (len(short.token_ids), short.finish_reason) == (4 * 8 + 1 - 5, "length")


def test_bad_requests_leave_their_neighbours_alone(engine_for, alone):
    bad = [
        ("", exactly(4), "empty"),
        ([], exactly(4), "empty"),
        (None, exactly(4), "empty"),
        ([VOCAB_SIZE], exactly(4), "outside the vocabulary"),
        ([-1], exactly(4), "outside the vocabulary"),
        ([2**70], exactly(4), "whole numbers"),
        ([1.5], exactly(4), "a prompt should be"),
        ([True], exactly(4), "a prompt should be"),
        (b"bytes", exactly(4), "a prompt should be"),
        ("a\ud800", exactly(4), "lone surrogate"),
        ("a" * 10**6, exactly(4), "characters is too long"),
        ("a", exactly(4, stop_token_ids=[VOCAB_SIZE]), "stop_token_ids"),
        ("a", exactly(4, bad_words=[" "]), "has no tokens"),
        ("a", {"max_tokens": 4}, "expected SamplingParams"),
        ("a", exactly(4, allowed_token_ids=[5], bad_words_token_ids=[[5]]), "no token"),
    ]
    prompts, params, causes = zip(*bad, strict=True)
    first, *refused, last = engine_for("llama").generate(
        ["one", *prompts, "two"], [exactly(4), *params, exactly(4)]
    )
    assert [first, last] == alone(["one", "two"], exactly(4))
    for result, cause in zip(refused, causes, strict=True):
        assert cause in result.error
        assert (result.finish_reason, result.token_ids) == ("error", [])


def test_arguments_of_the_wrong_kind_are_named(engine_for):
    engine = engine_for("llama")
    for prompts, params, cause in [
        (["a", "b"], [exactly(1)], "2 prompts and 1 SamplingParams"),
        (["a"], 16, "expected SamplingParams, got int"),
        (["a"], {"max_tokens": 1}, "expected SamplingParams, got dict"),
        (None, None, "a list of prompts, got NoneType"),
        ({"role": "user", "content": "hi"}, None, "a list of prompts, got dict"),
    ]:
        for call in (engine.generate, engine.stream):
            with pytest.raises(RequestError, match=cause):
                call(prompts, params)
    with pytest.raises(ConfigError, match="from_pretrained takes a model's name"):
        Engine("a/name")
    with pytest.raises(ConfigError, match="model is required"):
        Engine.from_pretrained(None)


def test_without_a_tokenizer_ids_run_and_text_is_refused(engine_for):
    params = [exactly(3), exactly(3), exactly(3, stop="x")]
    ids, text, stop = engine_for("llama-biased").generate([[5, 6], "hi", [5, 6]], params)
    assert (len(ids.token_ids), ids.text) == (3, None)
    assert "tokenizer" in text.error and "tokenizer" in stop.error


@pytest.mark.parametrize("overlap", [False, True])
def test_a_stop_string_ends_the_text_and_the_tokens(engine_for, tokenizer, overlap):
    engine = engine_for("llama", enable_overlap=overlap)
    letters = exactly(30, allowed_token_ids=tokenizer.encode("bcdefg"), temperature=5, seed=1)
    [free] = engine.generate(["x"], letters)
    stop = free.text[10:13]
    start = free.text.index(stop)
    deltas = list(engine.stream(["x"], letters.replace(stop=stop)))
    result = deltas[-1].result
    assert (result.text, result.finish_reason) == (free.text[:start], "stop")
    assert result.token_ids == free.token_ids[: start + 3]
    assert "".join(delta.text for delta in deltas) == result.text
    assert engine.generate(["x"], letters.replace(stop=stop)) == [result]


def test_an_end_token_is_in_the_ids_and_not_in_the_text(engine_for, tokenizer):
    engine, [x] = engine_for("llama"), tokenizer.encode("x")
    eos = SamplingParams(min_tokens=2, logit_bias={END: 100, x: 60})
    [result] = engine.generate(["a"], eos)
    assert (result.token_ids, result.text, result.finish_reason) == ([x, x, END], "xx", "stop")
    for partial in (False, True):
        params = SamplingParams(logit_bias={x: 100}, stop_token_ids=[x])
        [delta] = engine.stream(["a"], params, partial=partial)
        assert (delta.result.token_ids, delta.result.text) == ([x], "")


def test_bad_words_are_banned_bare_and_after_a_space(engine_for, tokenizer):
    [a], [spaced], [b] = (tokenizer.encode(text) for text in ("a", " a", "b"))
    assert tokenizer.encode_bad_words(["a", " b"]) == [(a,), (spaced,), (b,)]
    params = exactly(3, logit_bias={a: 100, spaced: 100, b: 60}, bad_words="a")
    assert engine_for("llama").generate(["x"], params)[0].text == "bbb"


def test_deltas_add_up_to_the_results(engine_for):
    engine, prompts = engine_for("llama", max_num_seqs=2), ["one", "", "two", "three"]
    deltas = list(engine.stream(prompts, exactly(20)))
    for index, result in enumerate(engine.generate(prompts, exactly(20))):
        own = [delta for delta in deltas if delta.index == index]
        assert [delta.result for delta in own] == [None] * (len(own) - 1) + [result]
        assert [token for delta in own for token in delta.token_ids] == result.token_ids
        assert "".join(delta.text or "" for delta in own) == (result.text or "")
    assert len(deltas) == 3 * 20 + 1


@pytest.mark.parametrize("overlap", [False, True])
def test_an_endless_source_is_read_lazily_and_freed_when_dropped(engine_for, overlap):
    engine, read = engine_for("llama", max_num_seqs=4, enable_overlap=overlap), itertools.count()
    deltas = engine.stream((tokens(9, seed) for seed in read), exactly(50))
    assert len(list(itertools.islice(deltas, 30))) == 30
    assert next(read) <= 2 * 4
    assert engine._loop.runner.not_need_stop()
    del deltas
    gc.collect()
    assert not engine._loop.runner.not_need_stop()


def test_two_callers_can_take_turns(engine_for, alone):
    engine = engine_for("llama")
    paused = engine.stream(["one"], exactly(10))
    next(paused)
    assert engine.generate(["two"], exactly(20)) == alone(["two"], exactly(20))
    assert [delta.result for delta in paused] == alone(["one"], exactly(10))


def test_a_live_source_does_not_stall_the_running_requests(engine_for):
    ended = []

    def prompts():
        yield "one"
        while not ended:
            yield None
        yield "two"

    for delta in engine_for("llama").stream(prompts(), exactly(5), partial=False):
        ended.append(delta.index)
    assert ended == [0, 1]


@pytest.fixture
def press_ctrl_c(monkeypatch):
    """In the engine's next step: the scheduler has counted it as run, and the runner has not."""

    def press(engine, times):
        runner = engine._loop.runner

        def submit(batch):
            monkeypatch.undo()
            for _ in range(times):
                signal.raise_signal(signal.SIGINT)
            return runner.submit(batch)

        monkeypatch.setattr(runner, "submit", submit)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's `&` ignores it
    yield press
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.parametrize("overlap", [False, True])
def test_ctrl_c_ends_one_call_after_its_step(engine_for, alone, press_ctrl_c, overlap):
    engine, prompts = engine_for("llama", enable_overlap=overlap), [tokens(40), tokens(5, 1)]
    bystander = engine.stream(prompts[1:], exactly(10))
    next(bystander)
    steps = engine.stats()["steps"]
    press_ctrl_c(engine, times=1)
    with pytest.raises(KeyboardInterrupt):
        engine.generate(prompts[:1], exactly(10))
    assert engine.stats()["steps"] == steps + 1
    results = [*engine.generate(prompts[:1], exactly(10)), list(bystander)[-1].result]
    assert results == alone(prompts, exactly(10))
    assert engine.stats()["prefix_cache_hit_tokens"] == 32


def test_an_engine_that_is_closed_or_was_interrupted_twice_says_so(checkpoint, press_ctrl_c):
    with Engine.from_pretrained(checkpoint("llama"), backend="cpu") as engine:
        press_ctrl_c(engine, times=2)
        with pytest.raises(KeyboardInterrupt):
            engine.generate(["a"])
        with pytest.raises(RunnerError, match="interrupted"):
            engine.generate(["a"])
    with pytest.raises(RunnerError, match="closed"):
        engine.generate(["a"])


def test_chats_that_take_turns_find_their_prefixes(engine_for, monkeypatch):
    # Llama 3 8B has 128 KiB of keys and values for each token.
    monkeypatch.setattr(ModelRunner, "block_bytes", 16 * 2**17)
    engine, chats = engine_for("llama"), [[20 + chat, *tokens(819)] for chat in range(3)]
    for chat in 2 * chats:
        engine.generate([chat], exactly(1))
    assert engine.stats()["prefix_cache_hit_tokens"] == 3 * 816
