"""The card's sampler at a real vocabulary's size, where its pieces, groups and limit show."""

from dataclasses import replace

import numpy as np
import pytest

from hpu_runner.forward_meta.build import Rows, Tables, build_forward_meta
from hpu_runner.forward_meta.sampling import SamplingMeta, TokenTable
from hpu_runner.forward_meta.shapes import Limits, StepShape
from hpu_runner.forward_meta.step import FORWARD, Output, Step
from hpu_runner.ops.contract import BackendOptions
from hpu_runner.ops.hpu.draw import CANDIDATES
from hpu_runner.ops.reference import sampler as reference
from hpu_runner.ops.registry import create_backend
from tests.support.bitmasks import random_bitmask

ROWS, VOCAB = 8, 50_257


@pytest.fixture(scope="module")
def backend():
    return create_backend("sim", BackendOptions(Limits(16, ROWS, 16, 8), "bfloat16"))


def sample(backend, logits, meta):
    nothing = np.zeros((1, 1), np.int32)
    tables = Tables(nothing, nothing[None], block_size=8, pad_block=0)
    output = Output(np.zeros(ROWS, np.int32), meta)
    backend.upload(
        Step({FORWARD: build_forward_meta(tables, Rows(), Rows(), StepShape(8, 1))}, [output])
    )
    return backend.read_samples(backend.sample(backend._device.put(logits), output))


def settings(**values):
    plain = {"temperature": 1, "top_p": 1, "min_p": 0, "noise": 0, "repetition_penalty": 1}
    plain |= {"presence_penalty": 0, "frequency_penalty": 0, "top_k": 0}
    return SamplingMeta(
        **{
            name: np.broadcast_to(value, ROWS).astype(np.int32 if name == "top_k" else np.float32)
            for name, value in (plain | values).items()
        }
    )


def table(rng, most, values):
    counts = rng.integers(0, most, ROWS) * (rng.random(ROWS) < 0.7)
    tokens = np.concatenate([rng.choice(VOCAB, count, replace=False) for count in counts])
    starts = np.append(0, counts.cumsum()).astype(np.int32)
    return TokenTable(starts, tokens.astype(np.int32), rng.choice(values, len(tokens)).astype("f4"))


def test_long_tables_and_every_filter_give_the_references_tokens_on_the_same_recipes(backend):
    rng, recipes = np.random.default_rng(0), []
    for most in (3, 400, 9000, 9000):
        logits = rng.normal(0, 5, (ROWS, VOCAB)).astype(np.float32)
        meta = settings(
            temperature=[0, *rng.uniform(0.5, 1.2, ROWS - 1)],
            top_k=[0, 0, 1, 50, 0, 3000, 0, 0],
            top_p=[1, 1, 1, 0.9, 0.5, 0.95, 1, 0.8],
            min_p=[0, 0, 0, 0, 0, 0, 0.1, 0.01],
            repetition_penalty=rng.uniform(0.7, 2, ROWS),
            presence_penalty=rng.uniform(-2, 2, ROWS),
            frequency_penalty=rng.uniform(-2, 2, ROWS),
            noise=rng.random(ROWS),
        )
        meta = replace(
            meta,
            bitmask=random_bitmask(rng, ROWS, VOCAB, [1, 0.5, 0.1]),
            allowed=random_bitmask(rng, ROWS, VOCAB, [1, most / VOCAB + 0.01]),
            bias=table(rng, most, [-np.inf, -3, 4]),
            history=table(rng, most, [0, 1, 3]),
            num_logprobs=5,
        )
        actual, expected = sample(backend, logits, meta), reference.sample(logits, meta)
        for name in ("tokens", "ranks", "top_tokens"):
            assert getattr(actual, name).tolist() == getattr(expected, name).tolist()
        assert actual.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
        recipes.append(backend.counters()["recipes"])
    assert len(set(recipes)) == 1


def test_plain_temperature_reaches_the_whole_vocabulary(backend):
    noise = np.array([0, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99, 1 - 2.0**-24])
    tokens = sample(backend, np.zeros((ROWS, VOCAB), np.float32), settings(noise=noise)).tokens
    assert tokens.tolist() == (noise * VOCAB).astype(int).tolist()


@pytest.mark.parametrize("wide", [{"top_p": 0.99}, {"top_k": 3 * CANDIDATES}])
def test_top_p_and_top_k_stop_at_the_likeliest_candidates(backend, wide):
    falling = np.tile(np.linspace(0, -1, VOCAB, dtype=np.float32), (ROWS, 1))
    tokens = sample(backend, falling, settings(noise=1 - 2.0**-24, **wide)).tokens
    assert tokens.tolist() == [CANDIDATES - 1] * ROWS
