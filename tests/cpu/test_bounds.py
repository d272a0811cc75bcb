"""Nothing that Python hands over can make native code leave its memory."""

import contextlib
from dataclasses import fields

import numpy as np
import paddle
import pytest

from hpu_runner.errors import ConfigError
from hpu_runner.forward_meta.sampling import SamplingMeta, TokenTable
from hpu_runner.forward_meta.step import FORWARD, Output, Step
from hpu_runner.ops import specs
from hpu_runner.ops.cache_layout import CacheLayout
from hpu_runner.ops.cpu import _native
from hpu_runner.ops.cpu.codes import Codes
from tests.support.cpu import Requests, normal, projection, run

LAYOUT = CacheLayout.uniform(1, 1, 4)
ONES = np.ones((4, 4), np.float32)
MLP = specs.MlpSpec(specs.Projection(ONES), specs.Projection(ONES))
ATTEND = specs.AttendSpec(num_heads=1, num_kv_heads=1, head_dim=4, scale=1.0, cache_layer=0)


def attention_spec(rng, **changes):
    square = projection(rng, 4, 4)
    fitting = {
        "query": square, "key_value": specs.KeyValueSpec(square, square), "output": square,
        "num_heads": 1, "num_kv_heads": 1, "head_dim": 4, "scale": 1.0, "cache_layer": 0,
        "rotary": specs.Rotary(normal(rng, 12, 2), normal(rng, 12, 2)),
    }  # fmt: skip
    return specs.AttentionSpec(**fitting | changes)


@pytest.fixture
def step(make, rng):
    """`step(change)` runs a mixed step whose meta went through `change`."""
    backend = make(block_size=4)
    embed = backend.embedding(
        specs.EmbeddingSpec(normal(rng, 50, 4), 0, normal(rng, 20, 4), normal(rng, 2, 4))
    )
    attend, requests = backend.attention(attention_spec(rng)), Requests(backend, LAYOUT, [12] * 3)

    def changed_step(change):
        meta = requests.meta([(0, 0, 5), (1, 2, 3)], [(2, 9)])
        meta.token_types = meta.token_ids % 2
        change(meta)
        backend.upload(Step({FORWARD: meta}))
        attend(embed(meta.ids_remove_padding, meta), meta)

    return changed_step


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("positions", -1, "negative"),
        ("positions", 12, "rotary"),
        ("positions", 20, "no embedding"),
        ("token_types", 2, "no embedding"),
        ("cache_slots", -1, "negative"),
        ("cache_slots", 40, "outside the cache"),
        ("block_list", -1, "negative"),
        ("block_list", 10, "outside the cache"),
        ("token_starts", 4, "overlap"),
        ("token_counts", 4, "outside its part"),
        ("context_lens", 6, "outside its blocks"),
        ("source_lens", 9, "outside its blocks"),
        ("block_starts", 3, "outside the block list"),
        ("block_counts", 1, "outside its blocks"),
    ],
)
def test_the_first_value_out_of_range_is_refused(step, field, value, message):
    def change(meta):
        owner = next(o for o in (meta, meta.prefill, *meta.prefill.blocks) if hasattr(o, field))
        getattr(owner, field)[..., -1] = value

    with pytest.raises(ValueError, match=message):
        step(change)


def test_garbled_steps_run_or_are_refused(step, rng):
    """It takes `make sanitize` to see an overrun that does not crash."""

    def garble(meta):
        owner = rng.choice(
            [meta, meta.prefill, meta.decode, *meta.prefill.blocks, *meta.decode.blocks]
        )
        arrays = [
            f.name for f in fields(owner) if isinstance(getattr(owner, f.name, 0), np.ndarray)
        ]
        name = rng.choice(arrays)
        array = getattr(owner, name).copy()
        array[..., rng.integers(array.shape[-1])] = rng.choice(
            [-(2**31), -1, 0, 1, 3, 9, 11, 39, 2**31 - 1]
        )
        shape = (*array.shape[:-1], array.shape[-1] + rng.choice([-1, 0, 0, 0, 1]))
        setattr(owner, name, np.resize(array, shape))

    ran = 0
    for _ in range(1000):
        with contextlib.suppress(ValueError):
            step(garble)
            ran += 1
    assert 100 < ran < 900


@pytest.mark.parametrize(
    "changes",
    [
        {"num_heads": 2},
        {"num_kv_heads": 0},
        {"head_dim": 2},
        {"cache_layer": 1},
        {"cache_group": 1},
        {"cache_group": -1},
        {"output": specs.Projection(np.ones((4, 5), np.float32))},
        {"query": specs.Projection(np.ones((4, 5), np.float32))},
        {"query": specs.Projection(np.ones((4, 4), np.float32), np.ones(5, np.float32))},
        {"query": specs.Projection(np.ones((4, 4), np.int8))},
        {"query_norm": specs.NormSpec(np.ones(5, np.float32), 1e-5)},
        {"position_bias": np.ones((1, 4), np.float32)},
    ],
)
def test_a_spec_that_does_not_fit_is_refused(make, rng, changes):
    backend = make()
    meta = Requests(backend, LAYOUT, [3]).upload([(0, 0, 3)])
    with pytest.raises(ValueError):
        run(backend, backend.attention(attention_spec(rng, **changes)), normal(rng, 3, 4), meta)


@pytest.mark.parametrize(
    ("format", "group", "order", "groups"),
    [
        ("nibbles", 48, [], 2),
        ("nibbles", 32, [], 1),
        ("coded_float32", 32, [0] * 63, 2),
        ("coded_float32", 32, [64] * 64, 2),
        ("int8", 32, [], 2),
    ],
)
def test_codes_that_do_not_fit_are_refused(format, group, order, groups):
    def pack(format, group, order, groups):
        scales = np.ones((4, groups), np.float32)
        codes = Codes(np.ones((4, 64), np.uint8), scales, np.int8(scales))
        codebook = _native.Codebook(group, False, range(16), 64, order)
        plain = ONES[0], _native.Activation.none, False, (0, 0)
        machine = _native.Machine("portable", 1)
        _native.Linear(machine, _native.Format[format], [codes], *plain, codebook)

    pack("nibbles", 32, [], 2)
    with pytest.raises(ValueError):
        pack(format, group, order, groups)


def test_operands_that_do_not_fit_are_refused(make, rng):
    backend = make()
    head, x = backend.head(projection(rng, 4, 4)), backend.from_host(normal(rng, 2, 4))
    with pytest.raises(ValueError, match="width"):
        run(backend, head, normal(rng, 2, 3))
    with pytest.raises(ValueError, match="rows"):
        backend.add(x, backend.from_host(normal(rng, 1, 4)))
    with pytest.raises(TypeError):
        head(paddle.to_tensor(np.ones((2, 4), np.int8), place=paddle.CPUPlace()))


@pytest.mark.parametrize(
    "misuse",
    [
        lambda backend, x, meta: backend.multiply(x(3, 4), x(3, 5)),
        lambda backend, x, meta: backend.weigh(2)(x(3, 4), x(3, 2)),
        lambda backend, x, meta: backend.weigh(0)(x(3, 4), x(2, 2)),
        lambda backend, x, meta: backend.head_norm(specs.NormSpec(ONES[0], 1e-5))(x(3, 6)),
        lambda backend, x, meta: backend.rotate(specs.Rotary(ONES, ONES))(x(3, 12), meta),
        lambda backend, x, meta: backend.rotate(specs.Rotary(ONES, ONES))(x(4, 8), meta),
        lambda backend, x, meta: backend.rotate(specs.Rotary(ONES[:2], ONES[:2]))(x(3, 8), meta),
        lambda backend, x, meta: backend.write_cache(0)(x(3, 4), x(3, 3), meta),
        lambda backend, x, meta: backend.write_cache(1)(x(3, 4), x(3, 4), meta),
        lambda backend, x, meta: backend.attend(ATTEND)(x(2, 4), None, None, meta),
        lambda backend, x, meta: backend.mix_experts([MLP], 2)(x(3, 4), x(3, 2)),
        lambda backend, x, meta: backend.mix_experts([MLP], 0)(x(3, 5), x(3, 2)),
    ],
)
def test_small_ops_refuse_operands_that_do_not_fit(make, rng, misuse):
    backend = make()
    meta = Requests(backend, LAYOUT, [3]).upload([(0, 0, 3)])
    with pytest.raises(ValueError, match=r"fit|size|past|rows|allocated"):
        misuse(backend, lambda *shape: backend.from_host(normal(rng, *shape)), meta)


def test_blocks_outside_the_cache_are_refused(make):
    backend = make()
    requests = Requests(backend, LAYOUT, [3])
    for block in (-1, 2):
        with pytest.raises(ValueError, match="outside the cache"):
            backend.fill_blocks([block], 0.0)
        with pytest.raises(ValueError, match="outside the cache"):
            backend.upload(Step({FORWARD: requests.meta()}, block_copies=np.int32([[0, block]])))
    with pytest.raises(ConfigError, match="no room"):
        backend.allocate_cache(LAYOUT, 2**50)


@pytest.mark.parametrize(
    "changes",
    [
        {"noise": np.float32([])},
        {"forced": np.int32([5])},
        {"num_logprobs": 6},
        {"bias": TokenTable(np.int32([0, 1]), np.int32([-1]), np.float32([0]))},
        {"history": TokenTable(np.int32([0, 2]), np.int32([1]), np.float32([0]))},
        {"bias": TokenTable(np.int32([0]), np.int32([]), np.float32([]))},
        {"allowed": np.int32([[1, 1]])},
        {"bitmask": np.int32([[1], [1]])},
    ],
)
def test_sampling_options_that_do_not_fit_are_refused(make, rng, changes):
    backend, one = make(), np.float32([1])
    meta = SamplingMeta(one, np.int32([0]), one, one, one, one, one, one / 2)
    for name, value in changes.items():
        setattr(meta, name, value)
    with pytest.raises(ValueError):
        backend.sample(backend.from_host(normal(rng, 1, 5)), Output(np.int32([0]), meta))
