"""Log-probabilities of given tokens, and of more tokens than a sampler reports."""

import math

import numpy as np
import pytest

from hpu_runner import Engine, ModelForwardBatch, SamplingParams
from tests.support.byte_tokenizer import VOCAB_SIZE
from tests.support.driving import finish, make_runner, prompt_of, request

PROMPT = prompt_of(5)


@pytest.fixture(scope="module")
def engine(checkpoint):
    with Engine.from_pretrained(checkpoint("llama"), backend="cpu", enable_overlap=True) as engine:
        yield engine


def test_the_whole_vocabulary_agrees_with_each_token_scored_as_a_prompt(engine):
    def run(prompts, **options):
        return engine.generate(prompts, SamplingParams(max_tokens=1, **options))

    scored = run([[*PROMPT, token] for token in range(VOCAB_SIZE)], prompt_logprobs=0)
    expected = {token: result.prompt_logprobs[-1] for token, result in enumerate(scored)}
    (whole,) = run([PROMPT], logprobs=-1)[0].top_logprobs
    assert whole == pytest.approx(expected, abs=1e-5)
    assert list(whole) == sorted(expected, key=expected.get, reverse=True)
    assert run([[*PROMPT, 9]], prompt_logprobs=-1)[0].prompt_top_logprobs[-1] == pytest.approx(
        whole
    )

    assert list(run([PROMPT], logprobs=65)[0].top_logprobs[0].items()) == list(whole.items())[:65]
    (given,) = run([PROMPT], logprob_token_ids=[200, 3, 77])[0].top_logprobs
    assert list(given.items()) == [(token, whole[token]) for token in (200, 3, 77)]


def test_neighbours_get_what_they_get_alone(engine):
    options = [{}, {"logprobs": 2}, {"logprobs": -1}, {"logprob_token_ids": [7], "logprobs": 9}]
    options += [{"logprobs": -1, "num_beams": 2}]
    params = [SamplingParams(max_tokens=4, ignore_eos=True, **each) for each in options]
    together = engine.generate([PROMPT] * len(params), params)
    assert together == [engine.generate([PROMPT], each)[0] for each in params]
    widths = [{len(top) for top in result.top_logprobs or ()} for result in together]
    assert widths == [set(), {2}, {VOCAB_SIZE}, {1}, {VOCAB_SIZE}]
    whole = together[2]
    assert whole.logprobs == [
        top[t] for top, t in zip(whole.top_logprobs, whole.token_ids, strict=True)
    ]


def test_a_bitmask_leaves_only_its_tokens(checkpoint):
    runner, joining = make_runner(checkpoint("llama")), request("a", PROMPT, logprobs=-1)
    batch = ModelForwardBatch(new_requests=[joining], num_scheduled_tokens={"a": len(PROMPT)})
    mask = np.array([[0b110000, *[0] * 7]], np.int32)
    top = runner.forward(batch).sample({"a": mask}).result().logprobs["a"].top
    assert set(top) == {4, 5} and sum(map(math.exp, top.values())) == pytest.approx(1)


def test_the_card_reads_its_logits_whole(checkpoint, monkeypatch):
    monkeypatch.setenv("HPU_WARMUP_BUCKET", "0")
    runner = make_runner(checkpoint("llama"), backend="sim", dtype="bfloat16")
    narrow = finish(runner, request("a", PROMPT, max_tokens=2, logprobs=64)).logprobs["a"]
    recipes = runner.backend.counters()["recipes"]
    wide = finish(runner, request("a", PROMPT, max_tokens=2, logprobs=-1)).logprobs["a"]
    assert runner.backend.counters()["recipes"] == recipes
    for few, many in zip(narrow, wide, strict=True):
        assert {token: many.top[token] for token in few.top} == pytest.approx(few.top, abs=1e-5)
        assert sum(map(math.exp, many.top.values())) == pytest.approx(1, abs=1e-5)


def test_a_token_that_the_model_lacks_is_refused(engine):
    (result,) = engine.generate([PROMPT], SamplingParams(logprob_token_ids=[VOCAB_SIZE]))
    assert result.finish_reason == "error" and "logprob_token_ids" in result.error
