import numpy as np
import pytest

from hpu_runner.forward_meta.step import FORWARD, Output, Step
from hpu_runner.ops.cache_layout import CacheLayout
from hpu_runner.ops.specs import EmbeddingSpec, ExpertsSpec, MlpSpec, NormSpec, RouteSpec
from tests.support import cpu
from tests.support.cpu import Requests, assert_same_bits, normal, projection, run

pytestmark = pytest.mark.usefixtures("every_path")


@pytest.mark.parametrize("centered", [False, True])
def test_add_norm_at_every_short_length(make, rng, centered):
    backend = make()
    for n in range(1, 40):
        spec = NormSpec(normal(rng, n), 1e-2, centered, normal(rng, n) if centered else None)
        op, x, residual = backend.add_norm(spec), normal(rng, 3, n) + 2, normal(rng, 3, n)
        tensors = backend.from_host(x), backend.from_host(residual)
        for given, total in ((tensors[:1], x), (tensors, x + residual)):
            normed, summed = map(backend.to_host, op(*given))
            np.testing.assert_allclose(normed, cpu.norm(spec, total), atol=1e-5)
            assert_same_bits(summed, total)
        assert_same_bits(backend.to_host(backend.add(*tensors)), x + residual)


@pytest.mark.parametrize("width", ["float32", "bfloat16", "int8", "int4", "int4, untied"])
@pytest.mark.parametrize("hidden", [5, 1100])
def test_embedding_and_its_tied_head(make, rng, width, hidden):
    tokens, positions, types = (cpu.to_bfloat16(normal(rng, n, hidden)) for n in (37, 60, 2))
    backend, untied = make(width.split(",")[0]), "untied" in width
    op = backend.embedding(EmbeddingSpec(tokens, 6, positions, types, untied=untied))
    requests = Requests(backend, CacheLayout.uniform(1, 1, 2), [60])
    requests.tables.token_ids[0] = np.arange(60) - 1
    meta = requests.meta([(0, 0, 60)])
    meta.token_types = meta.token_ids % 2
    backend.upload(Step({FORWARD: meta}))

    expected = positions + types[meta.token_types]
    expected[7:44] += tokens  # the ids before and after are another rank's
    # Only a table that serves no head takes 4 bits. They err by 7.5% of an input's typical weight,
    # which among 37 rows is up to 1.4, and the largest of 40,000 errors is 4.5 deviations.
    tolerance = 0.55 if untied else 0.05 if "int" in width else 1e-5
    embedded = backend.to_host(op(meta.ids_remove_padding, meta))
    np.testing.assert_allclose(embedded, expected, atol=tolerance)
    assert np.std((embedded - expected)[7:44]) < tolerance / 6
    x = normal(rng, 2, hidden) / hidden**0.5
    logits = cpu.rounding_of(backend)(x) @ tokens.T
    np.testing.assert_allclose(run(backend, op.tied_head(), x), logits, atol=tolerance)


def test_a_squeezed_table_gives_each_row_back_exactly(make, rng):
    tokens = cpu.to_bfloat16(normal(rng, 128, 192))
    tokens.flat[rng.choice(tokens.size, 60, replace=False)] = np.resize(
        [0, 2.0**-40, -(2.0**-126)], 60
    )
    backend = make("bfloat16")
    op = backend.embedding(EmbeddingSpec(tokens))
    requests = Requests(backend, CacheLayout.uniform(1, 1, 2), [128])
    requests.tables.token_ids[0] = np.arange(128)
    meta = requests.upload([(0, 0, 128)])
    np.testing.assert_array_equal(backend.to_host(op(meta.ids_remove_padding, meta)), tokens)


def experts_spec(rng, first, count, normalize):
    experts = [
        MlpSpec(projection(rng, 19, 21), projection(rng, 21, 19), projection(rng, 19, 21))
        for _ in range(count)
    ]
    return ExpertsSpec(
        router=normal(rng, 7, 21) / 3,
        experts=experts,
        top_k=3,
        normalize=normalize,
        first_expert=first,
        routing_bias=normal(rng, 7) / 10,
    )


@pytest.mark.parametrize(("first", "count", "normalize"), [(0, 7, True), (2, 3, False)])
def test_experts(make, rng, first, count, normalize):
    spec, x, backend = experts_spec(rng, first, count, normalize), normal(rng, 40, 21), make()
    shares = cpu.softmax(np.float64(x) @ spec.router.T)
    scores = shares + spec.routing_bias
    shares *= scores >= np.sort(scores)[:, [-spec.top_k]]
    shares /= shares.sum(1, keepdims=True) if normalize else 1
    expected = sum(shares[:, [first + e]] * cpu.mlp(spec.experts[e], x) for e in range(count))
    np.testing.assert_allclose(run(backend, backend.experts(spec), x), expected, atol=1e-5)


@pytest.mark.parametrize("width", ["bfloat16", "int8"])
def test_experts_give_the_same_bits_in_any_batch(make, rng, width):
    backend, x = make(width), normal(rng, 40, 21)
    op = backend.experts(experts_spec(rng, 0, 7, True))
    alone = np.concatenate([run(backend, op, row[None]) for row in x])
    x[0] = np.nan
    together = run(backend, op, x)
    assert np.isnan(together[0]).all()
    assert_same_bits(together[1:], alone[1:])


def test_routing_orders_scores_of_either_sign_and_gives_a_tie_to_the_first(make):
    bias, backend = np.float32([-3, -1, 2, -2, -1, -1, -0.5]), make()  # each share is 0.5
    router = np.zeros((7, 4), np.float32)
    spec = RouteSpec(router=router, top_k=4, normalize=False, scoring="sigmoid", routing_bias=bias)
    weights = run(backend, backend.route(spec), np.ones((1, 4), np.float32))
    assert weights.tolist() == [[0, 0.5, 0.5, 0, 0.5, 0, 0.5]]


def test_pooling(make, rng):
    backend, x = make(), normal(rng, 30, 7)
    pooled = run(
        backend, backend.gather_rows, x, Output(np.int32([4, 0]), lengths=np.int32([26, 1]))
    )
    np.testing.assert_allclose(pooled, [np.float64(x[4:]).mean(0), x[0]], atol=1e-6)
