import pytest

from hpu_runner import Engine, ModelError, RequestError, SamplingParams
from tests.oracle import expected

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def test_prompt_logprobs_equal_transformers_even_for_a_cached_prompt(engine_for):
    case = expected("greedy")["llama"][1]
    engine = engine_for("llama", block_size=4, max_num_batched_tokens=5)
    params = SamplingParams(max_tokens=1, prompt_logprobs=2)
    for result in engine.generate([case["prompt"]] * 2, params):
        assert result.prompt_logprobs == pytest.approx(case["prompt_logprobs"], abs=1e-3)
        assert [len(top) for top in result.prompt_top_logprobs] == [2] * 12


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_perplexity_equals_transformers(engine_for, name):
    engine = engine_for(name, max_num_batched_tokens=19)
    for case in expected("perplexity")[name]:
        result = engine.perplexity(case["prompt"], window=case["window"], stride=case["stride"])
        assert result.tokens == case["scored"]
        assert result.perplexity == pytest.approx(case["perplexity"], rel=1e-3)


def test_perplexity_defaults_to_whole_windows_half_a_window_apart(engine_for):
    [case] = [case for case in expected("perplexity")["llama"] if case["window"] == 32]
    result = engine_for("llama", max_model_len=32).perplexity(case["prompt"])
    assert result.perplexity == pytest.approx(case["perplexity"], rel=1e-3)


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("a", {}, "at least 2 tokens"),
        ("abc", {"window": 2000}, "window"),
        ("abc", {"window": 8, "stride": 8}, "stride"),
        ("abc", {"window": 8.5}, "window"),
        ("abc", {"stride": "2"}, "stride"),
        (None, {}, "expected text or token ids"),
        (b"abc", {}, "expected text or token ids"),
        ([5, 6, 10**6], {}, "outside the vocabulary"),
    ],
)
def test_perplexity_refuses_what_it_cannot_score(engine_for, text, options, cause):
    with pytest.raises(RequestError, match=cause):
        engine_for("llama").perplexity(text, **options)


def test_embeddings_of_text_equal_transformers():
    cases = expected("pooling")[EMBEDDER]
    with Engine.from_pretrained(EMBEDDER, backend="cpu", dtype="float32") as engine:
        for case, result in zip(cases, engine.embed(case["text"] for case in cases), strict=True):
            assert result.embedding == pytest.approx(case["pooled"], abs=1e-3)


def test_scores_of_pairs_equal_transformers():
    cases = expected("pooling")[RERANKER]
    with Engine.from_pretrained(RERANKER, backend="cpu", dtype="float32") as engine:
        results = engine.rerank(cases[0]["query"], [case["text"] for case in cases])
    scores = [case["pooled"][0] for case in cases]
    assert [result.score for result in results] == pytest.approx(scores, abs=1e-3)


def test_a_score_is_the_same_alone_and_in_any_batch(engine_for):
    texts = ["x" * length for length in (1, 40, 0, 17, 33, 2)]
    alone = [engine_for("bert-rerank").rerank("q", [text])[0] for text in texts]
    assert len({result.score for result in alone}) == len(texts)
    tight = {"max_num_batched_tokens": 50, "block_size": 8, "num_blocks": 7, "enable_overlap": True}
    for settings in ({}, tight):
        assert engine_for("bert-rerank", **settings).rerank("q", texts) == alone


def test_truncation_is_explicit(engine_for):
    engine, long = engine_for("bert", max_model_len=12), "0123456789abcdef"
    refused, not_text, fits = engine.embed([long, 5, long[:10]])
    assert "18 tokens" in refused.error and "truncate" in refused.error
    assert "expected text" in not_text.error
    assert engine.embed([long, long * 10**4], truncate=True) == [fits, fits]
    assert engine.embed([long]) == [refused]

    engine = engine_for("bert-rerank", max_model_len=12)
    assert engine.rerank("q", [long], truncate=True) == engine.rerank("q", [long[:8]])


def test_a_source_text_must_fit_the_token_budget(engine_for):
    long, short = engine_for("bert", max_num_batched_tokens=8).embed(["x" * 7, "x" * 6])
    assert "max_num_batched_tokens" in long.error and short.error is None
    long, short = engine_for("t5", max_num_batched_tokens=8).generate(["x" * 7, "x" * 6])
    assert "max_num_batched_tokens" in long.error and short.error is None


def test_t5_takes_the_source_alone_as_its_prompt(engine_for):
    cases = expected("greedy")["t5"]
    params = SamplingParams(max_tokens=20, ignore_eos=True)
    results = engine_for("t5").generate([case["prompt"] for case in cases], params)
    assert [result.token_ids for result in results] == [case["tokens"] for case in cases]


@pytest.mark.parametrize(
    ("name", "job", "arguments"),
    [
        ("llama", "embed", [["a"]]),
        ("bert", "rerank", ["q", ["a"]]),
        ("bert-rerank", "generate", [["a"]]),
        ("t5", "perplexity", ["abc"]),
    ],
)
def test_a_model_asked_for_another_job_says_so(engine_for, name, job, arguments):
    with pytest.raises(ModelError, match=job):
        getattr(engine_for(name), job)(*arguments)
