"""Every architecture, through ModelRunner, against what transformers computes in float32."""

import numpy as np
import pytest

from hpu_runner import ModelRunner
from tests.oracle import expected
from tests.support.against_oracle import assert_same_output, config_for, follow, generate, pool
from tests.support.checkpoints import MODELS

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GENERATORS = [name for name in MODELS if not name.startswith("bert")]
ENCODERS = [name for name in MODELS if name.startswith("bert")]
REAL_GENERATORS = [SMOLLM2, "distilbert/distilgpt2", "google/flan-t5-small"]
REAL_ENCODERS = ["sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"]


def on_both(names):
    return [(name, backend) for name in names for backend in ("reference", "cpu")]


@pytest.fixture(autouse=True)
def no_warmup(monkeypatch):
    """Only what is compiled depends on it, and that is tested elsewhere."""
    monkeypatch.setenv("HPU_WARMUP_BUCKET", "0")


@pytest.mark.parametrize(
    ("name", "backend"),
    [*on_both(GENERATORS), (SMOLLM2, "reference"), *((name, "cpu") for name in REAL_GENERATORS)],
)
def test_float32_gives_the_same_tokens_and_logprobs(model, name, backend):
    cases = expected("greedy")[name]
    runner = ModelRunner.from_config(config_for(model(name), backend))
    assert_same_output(generate(runner, cases), cases)


@pytest.mark.parametrize(("name", "backend"), on_both(ENCODERS + REAL_ENCODERS))
def test_float32_gives_the_same_embeddings_and_scores(model, name, backend):
    cases = expected("pooling")[name]
    runner = ModelRunner.from_config(config_for(model(name), backend, max_model_len=160))
    want = [case["pooled"] for case in cases]
    np.testing.assert_allclose(pool(runner, cases), want, rtol=0, atol=1e-3)


NEAR_TIE = 2**-3  # one step of bfloat16 at these models' best logits, which reach 16 and more
NEAR_ROUTING_TIE = 2**-4  # relative; choosing another expert changes the logits outright
WORST_ERROR, MEAN_ERROR = 0.25, 2**-4  # of a log-probability; `sim` reaches 0.10 and 0.04


def routing_ties(case):
    return np.less(case.get("routing_margins", [1] * len(case["tokens"])), NEAR_ROUTING_TIE)


def near_ties(case):
    return np.less(case["margins"], NEAR_TIE) | routing_ties(case)


@pytest.mark.parametrize(
    ("name", "backend"),
    [*on_both(GENERATORS), *((name, "sim") for name in GENERATORS), (SMOLLM2, "cpu")],
)
def test_bfloat16_departs_only_at_a_near_tie(model, name, backend):
    cases = expected("greedy")[name]
    runner = ModelRunner.from_config(config_for(model(name), backend, "bfloat16"))
    errors = []
    for case, entries in zip(cases, follow(runner, cases), strict=True):
        assert near_ties(case)[[entry.rank > 1 for entry in entries]].all()
        own = abs(np.subtract([entry.logprob for entry in entries], case["logprobs"]))
        # Later tokens attend to one that did get another expert, so they count in the mean alone.
        rerouted = np.logical_or.accumulate(routing_ties(case) & (own > WORST_ERROR))
        assert (own[~rerouted] <= WORST_ERROR).all()
        errors += list(own[~routing_ties(case)])
    assert np.mean(errors) < MEAN_ERROR


@pytest.mark.parametrize("backend", ["cpu", "sim"])
@pytest.mark.parametrize("name", ENCODERS)
def test_bfloat16_embeddings_and_scores_are_close(model, name, backend):
    cases = expected("pooling")[name]
    runner = ModelRunner.from_config(
        config_for(model(name), backend, "bfloat16", max_model_len=160)
    )
    want = np.array([case["pooled"] for case in cases])
    assert np.linalg.norm(pool(runner, cases) - want) < 2**-5 * np.linalg.norm(want)


@pytest.mark.parametrize("name", GENERATORS)
def test_tiny_checkpoints_say_enough_to_tell_a_fault(name):
    cases = expected("greedy")[name]
    ties = np.concatenate([near_ties(case) for case in cases])
    assert len({token for case in cases for token in case["tokens"]}) > len(ties) / 3
    assert ties.mean() < 0.5
