"""Each option against its formula, worked on the raw log-probabilities that the runner reports."""

import math
from collections import Counter

import numpy as np
import pytest

from hpu_runner.model_runner.features.sampling import noise
from tests.support.driving import finish, make_runner, prompt_of, request

PROMPT = prompt_of(12)
SOME = tuple(range(20, 30))


@pytest.fixture(scope="module", params=["cpu", "reference"])
def runner(checkpoint, request):
    settings = {"max_num_seqs": 64, "max_num_batched_tokens": 256}
    return make_runner(checkpoint("llama"), backend=request.param, **settings)


def run(runner, **params):
    return finish(runner, request("a", PROMPT, **params))


def first_tokens(runner, count, **params):
    """One token each under `count` seeds. All share the prompt's blocks."""
    run(runner, max_tokens=1)
    tokens = Counter()
    for first in range(0, count, 64):
        requests = [
            request(str(seed), PROMPT, max_tokens=1, seed=seed, **params)
            for seed in range(first, first + 64)
        ]
        for each in requests:
            each.num_computed_tokens = len(PROMPT) - 1
        tokens.update(own[0] for own in finish(runner, *requests).tokens.values())
    return tokens


def likeliest(runner):
    top = run(runner, max_tokens=1, logprobs=64).logprobs["a"][0].top
    return list(top), np.exp(list(top.values()))


def test_logprobs_are_raw_whatever_the_options(runner):
    plain = run(runner, max_tokens=1, logprobs=64).logprobs["a"][0]
    third = list(plain.top)[2]
    edited = run(runner, max_tokens=1, logprobs=2, logit_bias={third: 50}, temperature=0.3)
    entry = edited.logprobs["a"][0]
    assert (plain.rank, entry.token_id, entry.rank) == (1, third, 3)
    assert entry.logprob == plain.top[third]
    assert entry.top == dict(list(plain.top.items())[:2])


def test_tokens_are_drawn_in_proportion(runner):
    tokens, shares = likeliest(runner)
    expected = shares[:4] ** (1 / 1.5) / (shares[:4] ** (1 / 1.5)).sum()
    drawn = first_tokens(runner, 512, temperature=1.5, top_k=4)
    assert set(drawn) == set(tokens[:4])
    for token, share in zip(tokens, expected, strict=False):
        assert abs(drawn[token] - 512 * share) < 4 * math.sqrt(512 * share * (1 - share))


def test_top_p_keeps_the_fewest_tokens_that_reach_it(runner):
    tokens, shares = likeliest(runner)
    drawn = first_tokens(runner, 128, temperature=1, top_p=shares[:2].sum() + shares[2] / 2)
    assert set(drawn) == set(tokens[:3])


def test_min_p_is_relative_to_the_likeliest(runner):
    tokens, shares = likeliest(runner)
    drawn = first_tokens(runner, 128, temperature=1, min_p=shares[2:4].mean() / shares[0])
    assert set(drawn) == set(tokens[:3])


@pytest.mark.parametrize(("presence", "frequency"), [(1.5, 0), (0, 0.8), (-1.0, 0.3)])
def test_presence_and_frequency_count_the_output_alone(runner, presence, frequency):
    told = run(
        runner, max_tokens=40, logprobs=64, presence_penalty=presence, frequency_penalty=frequency
    )
    seen, changed = Counter(), 0
    for entry in told.logprobs["a"]:
        scores = {
            t: p - seen[t] * frequency - (seen[t] > 0) * presence for t, p in entry.top.items()
        }
        assert entry.token_id == max(scores, key=scores.get)
        seen[entry.token_id] += 1
        changed += entry.rank > 1
    assert changed


def test_the_repetition_penalty_counts_the_prompt(runner):
    prompt = list(range(10, 110))
    plain = finish(runner, request("a", prompt, max_tokens=20)).tokens["a"]
    penalized = finish(runner, request("a", prompt, max_tokens=20, repetition_penalty=1000))
    assert set(plain) & set(prompt)
    assert len(set(penalized.tokens["a"]) - set(prompt)) == 20


def test_allowed_tokens(runner):
    tokens = run(runner, max_tokens=20, temperature=2, seed=1, allowed_token_ids=SOME).tokens["a"]
    assert set(tokens) <= set(SOME)
    assert len(set(tokens)) > 2


def test_a_bad_word_is_never_completed(runner):
    plain = run(runner).tokens["a"]
    assert plain[0] not in run(runner, bad_words_token_ids=[plain[:1]]).tokens["a"]
    censored = run(runner, bad_words_token_ids=[plain[1:4]]).tokens["a"]
    assert censored[:3] == plain[:3]
    assert censored[3] != plain[3]
    # A word that starts in the prompt does not count.
    assert run(runner, bad_words_token_ids=[[PROMPT[-1], plain[0]]]).tokens["a"] == plain


def test_options_that_leave_no_token_fail_that_request(runner):
    told = run(runner, allowed_token_ids=[5], bad_words_token_ids=[[5]])
    assert (told.tokens, told.reasons) == ({"a": []}, {"a": "error"})


def test_a_seed_gives_the_same_tokens_among_strangers(runner):
    seeded = {"temperature": 0.8, "seed": 42}
    alone = run(runner, **seeded).tokens["a"]
    crowd = finish(
        runner,
        request("other", PROMPT, range(16, 32), temperature=0.8, seed=7, top_k=3, logprobs=1),
        request("a", PROMPT, **seeded),
        request("free", PROMPT, range(32, 48), temperature=5, frequency_penalty=1),
    )
    assert crowd.tokens["a"] == alone != crowd.tokens["other"]
    assert set(crowd.logprobs) == {"other"}
    assert run(runner, temperature=5).tokens != run(runner, temperature=5).tokens


def test_noise_is_uniform_along_positions():
    values = noise(np.full(20_000, 42, np.uint64), np.arange(20_000, dtype=np.int32))
    assert values.min() >= 0 and values.max() < 1
    assert np.abs(np.histogram(values, 10, (0, 1))[0] - 2000).max() < 4 * math.sqrt(2000)
    assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 0.03


@pytest.mark.parametrize("budget", [7, 128])
def test_prompt_logprobs_equal_those_of_generating_the_same_tokens(checkpoint, budget):
    runner = make_runner(checkpoint("llama"), max_num_batched_tokens=budget)
    made = finish(runner, request("a", [9], max_tokens=127, temperature=1, seed=0, logprobs=2))
    scored = finish(runner, request("a", [9, *made.tokens["a"]], prompt_logprobs=2))
    assert scored.prompt_logprobs["a"] == made.logprobs["a"]
    assert scored.reasons == {"a": "length"}
