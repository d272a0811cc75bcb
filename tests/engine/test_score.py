import pytest

from hpu_runner import ModelError
from tests.oracle import expected
from tests.support.byte_tokenizer import START
from tests.support.driving import prompt_of


@pytest.mark.parametrize(
    "settings",
    [
        {"block_size": 4, "max_num_batched_tokens": 5},
        {"block_size": 2, "num_blocks": 8, "max_num_batched_tokens": 3, "enable_overlap": True},
        {"max_model_len": 12},
        {"backend": "reference", "enable_prefix_caching": False},
    ],
    ids=["chunks", "tight", "one over the limit", "reference"],
)
def test_every_split_of_a_text_gets_transformers_sum(engine_for, settings):
    case = expected("greedy")["llama"][1]
    tokens, splits = case["prompt"], range(1, 13)
    scores = engine_for("llama", **settings).score((tokens[:at], tokens[at:]) for at in splits)
    sums = [sum(case["prompt_logprobs"][at - 1 :]) for at in splits]
    assert [score.logprob for score in scores] == pytest.approx(sums, abs=1e-3)


def test_only_transformers_own_continuation_is_greedy(engine_for):
    case = expected("greedy")["llama"][1]
    own = case["tokens"][:4]
    others = [[*own[:3], own[3] + 1], [own[0] + 1, *own[1:]]]
    scores = engine_for("llama").score([(case["prompt"], each) for each in (own, *others)])
    assert [score.greedy for score in scores] == [True, False, False]


def test_a_shared_context_is_computed_once(engine_for):
    engine, context = engine_for("llama", max_model_len=400), [4 + i % 200 for i in range(325)]
    together = engine.score([(context, [choice]) for choice in range(5, 9)])
    assert engine.stats()["scheduled_tokens"] == 325 + 3 * (325 % 16)
    alone = engine_for("llama", max_model_len=400, enable_prefix_caching=False)
    assert together == alone.score([(context, [choice]) for choice in range(5, 9)])


def test_large_blocks_share_the_contexts_last_one_too(engine_for):
    engine = engine_for("llama", max_model_len=400, block_size=128)
    context = [4 + i % 200 for i in range(325)]
    engine.score([(context, [choice]) for choice in range(5, 9)])
    assert engine.stats()["scheduled_tokens"] == 325 + 3


@pytest.mark.parametrize("overlap", [False, True])
def test_pairs_in_turn_leave_no_trace_in_one_another(engine_for, overlap):
    contexts = [prompt_of(50), prompt_of(20, 1), prompt_of(50)[:49]]
    endings = [prompt_of(length, length) for length in (1, 30, 45, 2, 20) * 2]
    pairs = [(context, ending) for context in contexts for ending in endings]
    pairs[13] = ([], [5])
    # These would be served the blocks that a later choice has overwritten.
    pairs += [(context + ending, [5]) for context, ending in pairs[:3]]
    tight = {"block_size": 32, "num_blocks": 4, "max_num_batched_tokens": 24, "max_model_len": 96}
    engine = engine_for("llama", **tight, enable_overlap=overlap)
    alone = engine_for("llama", enable_prefix_caching=False)
    assert engine.score(pairs) == alone.score(pairs)
    assert engine.stats()["preemptions"]
    for some in pairs[1:3], pairs[-2:]:
        assert engine.score(some) == alone.score(some)


def test_texts_are_tokenized_as_one(engine_for):
    engine = engine_for("llama")
    encode = engine.tokenizer.encode
    as_text = engine.score([("x t", "he y"), ("x ", "a"), ("x", "y"), ("", "y")])
    seams = [("x ", "the y"), ("x", " a"), ("x", "y")]  # "the" and " a" are single tokens
    as_tokens = [*((encode(a), encode(b)) for a, b in seams), ([START], encode("y"))]
    assert as_text == engine.score(as_tokens) and not any(score.error for score in as_text)


def test_a_bad_pair_is_named_and_the_others_run(engine_for):
    bad = {
        "continuation is empty": ("a", ""),
        "context is empty": ([], [5]),
        "both be text": ("a", [5]),
        "a pair": "ab",
        "outside the vocabulary": ([5], [6, 9999]),
        "max_model_len is 16": ("x" * 17, "y"),
    }
    *refused, good = engine_for("llama", max_model_len=16).score([*bad.values(), ("a", "b")])
    assert all(cause in score.error for cause, score in zip(bad, refused, strict=True))
    assert good.logprob < 0
    with pytest.raises(ModelError, match="score needs a causal language model"):
        engine_for("t5").score([("a", "b")])
