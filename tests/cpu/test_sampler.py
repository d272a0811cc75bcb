"""Against the reference sampler, which sorts in float64."""

from dataclasses import replace

import numpy as np
import pytest

from hpu_runner.forward_meta.sampling import FAILED, SamplingMeta, TokenTable
from hpu_runner.forward_meta.step import Output
from hpu_runner.ops.reference import sampler as reference
from tests.support.bitmasks import random_bitmask
from tests.support.cpu import normal

pytestmark = pytest.mark.usefixtures("every_path")


def sample(backend, logits, meta):
    tensor = backend.from_host(logits)
    output = Output(np.zeros(len(logits), np.int32), meta)
    samples = backend.read_samples(backend.sample(tensor, output))
    np.testing.assert_array_equal(backend.to_host(tensor), logits)
    return samples


def random_table(rng, rows, vocab, values):
    counts = rng.choice([0, 0, min(vocab, 3), (vocab + 1) // 2], rows)
    tokens = np.concatenate([rng.permutation(vocab)[:count] for count in counts])
    starts = np.int32([0, *counts.cumsum()])
    return TokenTable(starts, np.int32(tokens), np.float32(rng.choice(values, len(tokens))))


def random_options(rng, rows, vocab):
    def one_of(*values):
        return np.float32(rng.choice(values, rows))

    return SamplingMeta(
        temperature=one_of(0, 1e-40, 0.3, 1, 1, 8),
        top_k=np.int32(one_of(0, 0, 1, 2, 4, 40, vocab - 1, vocab + 1)),
        top_p=one_of(1, 1, 1e-9, 0.313, 0.947),
        min_p=one_of(0, 0, 0, 0.05, 1),
        repetition_penalty=one_of(1, 2),
        presence_penalty=one_of(0, 0.5),
        frequency_penalty=one_of(0, -0.25),
        noise=rng.random(rows, np.float32) * one_of(0, 1, 1, 1, 1, 1),
        bitmask=random_bitmask(rng, rows, vocab, [1, 1, 1, 0.9, 0.5, 0.01, 0]),
        allowed=random_bitmask(rng, rows, vocab, [1, 1, 0.5, 0.05]),
        bias=random_table(rng, rows, vocab, [-np.inf, 2, -1]),
        history=random_table(rng, rows, vocab, [0, 1, 3]),
        num_logprobs=min(vocab, 20),
    )


@pytest.mark.parametrize("vocab", [1, 2, 17, 128, 129, 260, 1000, 6001])
@pytest.mark.parametrize("ties", [False, True])
def test_every_option_at_once(make, rng, vocab, ties):
    logits, meta = 3 * normal(rng, 80, vocab), random_options(rng, 80, vocab)
    if ties:
        logits = np.where(logits < -3, -np.inf, logits.round())
    ours, expected = sample(make(), logits, meta), reference.sample(logits, meta)
    np.testing.assert_array_equal(ours.tokens, expected.tokens)
    finite = expected.tokens != FAILED
    for field in ("ranks", "top_tokens", "logprobs", "top_logprobs"):
        np.testing.assert_allclose(
            getattr(ours, field)[finite], getattr(expected, field)[finite], 0, 5e-6
        )


def test_the_largest_noise_takes_the_last_token_that_is_kept(make, rng):
    logits, off = normal(rng, 64, 700) / 4, np.zeros(64, np.float32)
    noise = off + np.nextafter(np.float32(1), 0, dtype=np.float32)
    meta = SamplingMeta(off + 1, np.int32(off + 300), off + 1, off, off + 1, off, off, noise)
    expected = np.argsort(-logits)[:, :300].max(axis=1)
    np.testing.assert_array_equal(sample(make(), logits, meta).tokens, expected)


def test_broken_rows_fail_alone_even_when_forced(make, rng):
    logits, meta = normal(rng, 4, 300), random_options(rng, 4, 300)
    logits[0, 299], logits[1, 0], logits[2] = np.nan, np.inf, -np.inf
    meta.bitmask[:] = -1
    meta.bitmask[:2, [0, -1]] = 0  # a mask hides no NaN or +inf
    samples = sample(make(), logits, replace(meta, forced=np.int32([1, 2, 3, 4])))
    assert samples.tokens.tolist() == [FAILED, FAILED, FAILED, 4]
    assert samples.ranks[3] == 1 + (logits[3] > logits[3, 4]).sum()


def test_senseless_options_still_give_a_token_of_the_vocabulary(make, rng):
    logits, meta = normal(rng, 200, 300), random_options(rng, 200, 300)
    for field in ("temperature", "top_p", "min_p", "noise", "repetition_penalty"):
        getattr(meta, field)[:] = rng.choice([np.nan, np.inf, -1, 0, 0.5, 0.5, 2], 200)
    meta.top_k[::7] = -5
    assert set(sample(make(), logits, meta).tokens) <= {FAILED, *range(300)}
