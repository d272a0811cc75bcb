import numpy as np
import paddle
import pytest

from hpu_runner.ops.cache_layout import CacheLayout
from hpu_runner.ops.groups import Group
from hpu_runner.ops.specs import EmbeddingSpec, MlpSpec, NormSpec
from tests.support.cpu import Requests, assert_same_bits, normal, projection, run


class Twins(Group):
    """The second of two ranks. The first holds the negatives of its numbers, times a half."""

    def __init__(self):
        super().__init__(rank=1, size=2)

    def all_reduce(self, x):
        x.set_value(x.numpy() / 2)

    def all_gather(self, x):
        return paddle.to_tensor(np.vstack([-x.numpy() / 2, x.numpy()]), place=paddle.CPUPlace())


@pytest.fixture
def backend(make):
    return make()


@pytest.fixture
def model(backend, rng):
    embed = backend.embedding(EmbeddingSpec(normal(rng, 50, 10)))
    norm = backend.add_norm(NormSpec(normal(rng, 10), 1e-5))
    mlp = backend.mlp(MlpSpec(projection(rng, 30, 10), projection(rng, 10, 30)))
    narrow = backend.mlp(MlpSpec(projection(rng, 30, 10), projection(rng, 3, 30)))
    reduce, shared = backend.all_reduce(Twins()), backend.across_ranks(mlp, Twins(), Twins())

    def forward(ids, meta):
        forward.calls += 1
        first = x = embed(ids, meta)
        residual = None
        for _ in range(3):
            x, residual = norm(x, residual)
            x = reduce(backend.add(mlp(x), shared(x)))
        return narrow(backend.add(norm(x, residual)[0], first))

    forward.calls = 0
    return forward


def test_a_replay_equals_the_model_without_calling_it(backend, model):
    captured, requests = (
        backend.capture(model),
        Requests(backend, CacheLayout.uniform(1, 1, 2), [50]),
    )
    sizes = [3, 3, 1, 40, 17]
    for start, tokens in enumerate(sizes):
        meta = requests.upload([(0, start, tokens)])
        replayed = captured(meta.ids_remove_padding, meta)
        assert_same_bits(*map(backend.to_host, (replayed, model(meta.ids_remove_padding, meta))))
    assert model.calls == len(sizes) + 1


def test_results_last_through_their_step(backend, rng):
    spec, x = projection(rng, 5, 4), normal(rng, 2, 3, 4)
    head = backend.head(spec)
    results = [head(backend.from_host(rows)) for rows in x]
    np.testing.assert_allclose([*map(backend.to_host, results)], x @ spec.weight.T, atol=1e-5)


def test_collectives(backend, rng):
    x, twins = normal(rng, 3, 4), Twins()
    assert_same_bits(run(backend, backend.all_reduce(twins), x), x / 2)
    assert_same_bits(run(backend, backend.gather_vocab(twins, 7), x), np.hstack([-x / 2, x[:, :3]]))
    doubled = backend.across_ranks(lambda rows: backend.add(rows, rows), twins, twins)
    assert_same_bits(run(backend, doubled, x), x)
