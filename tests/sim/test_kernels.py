"""Paddle's ordinary ops on the card, against Paddle's own CPU kernels."""

import numpy as np
import paddle
import pytest
from paddle.incubate.nn.functional import fused_rms_norm
from paddle.nn import functional

from hpu_runner.errors import DeviceError
from tests.support.card_tensors import BF16, PLACE, assert_close, get, normal, put

UNARY = "exp abs tanh sin cos floor ceil"
BINARY = "add subtract multiply divide maximum minimum"
TESTS = "equal not_equal less_than less_equal greater_than greater_equal"


# x and y are [4, 6]; i is int32 [3].
def rms_norm(x, weight, residual=None):
    if x.place.is_custom_place():
        return list(fused_rms_norm(x, weight, None, 0.5, 1, residual=residual)[:2])
    # Paddle's own CPU kernel crashes on a processor without AVX-512.
    x = x if residual is None else x + residual
    return [x / ((x * x).mean(axis=1, keepdim=True) + 0.5).sqrt() * weight, x]


OPS = {
    **{name: lambda x, y, i, name=name: getattr(paddle, name)(x) for name in UNARY.split()},
    **{
        name: lambda x, y, i, name=name: getattr(paddle, name)(x.abs())
        for name in ("log", "sqrt", "rsqrt")
    },
    **{
        name: lambda x, y, i, name=name: getattr(functional, name)(x)
        for name in ("relu", "silu", "sigmoid")
    },
    **{name: lambda x, y, i, name=name: getattr(paddle, name)(x, y[:1]) for name in BINARY.split()},
    **{
        name: lambda x, y, i, name=name: getattr(paddle, name)(x.floor(), y.floor())
        for name in TESTS.split()
    },
    **{
        name: lambda x, y, i, name=name: getattr(paddle, name)(x > y, x > y.abs())
        for name in (f"{a}_{b}" for a in ("logical", "bitwise") for b in ("and", "or", "xor"))
    },
    **{
        name: lambda x, y, i, name=name: getattr(paddle, name)(x, axis=-1, keepdim=True)
        for name in ("sum", "mean", "max", "min", "argmax")
    },
    "logical_not": lambda x, y, i: paddle.logical_not(x > y),
    "bitwise_not": lambda x, y, i: paddle.bitwise_not(i),
    "scale": lambda x, y, i: paddle.scale(x, 3.0, 0.5, bias_after_scale=False),
    "where": lambda x, y, i: paddle.where(x > y, x, y),
    "cast": lambda x, y, i: x.floor().cast("int32"),
    "full_like": lambda x, y, i: paddle._C_ops.full_like(x, 1.5, x.dtype, x.place),
    "full": lambda x, y, i: paddle._C_ops.full([2, 3], float("-inf"), x.dtype, x.place),
    "assign": lambda x, y, i: x.clone(),
    "contiguous": lambda x, y, i: x[1:, 1::2].T.contiguous(),
    "concat": lambda x, y, i: paddle.concat([x, y], axis=1),
    "stack": lambda x, y, i: paddle.stack([x, y], axis=1),
    "expand": lambda x, y, i: x[:1].expand([2, 3, -1]).contiguous(),
    "index_select": lambda x, y, i: paddle.index_select(x, i, axis=1),
    "gather": lambda x, y, i: paddle.gather(x, i),
    "embedding": lambda x, y, i: functional.embedding(i, x),
    "index_sample": lambda x, y, i: paddle.index_sample(x[:3], i.reshape([3, 1])),
    "index_put": lambda x, y, i: paddle.index_put(x, (i,), y[:3]),
    "scatter": lambda x, y, i: paddle.scatter(x, i, y[:3]),
    "scatter, adding": lambda x, y, i: paddle.scatter(x, i * 0, y[:3], overwrite=False),
    "sum of all": lambda x, y, i: x.sum(),
    "topk": lambda x, y, i: paddle.topk(x, 3, axis=1)[0],
    "topk's indices": lambda x, y, i: paddle.topk(x, 2, axis=0, largest=False)[1],
    "cumsum": lambda x, y, i: x.reshape([2, 4, 3]).cumsum(axis=1),
    "softmax": lambda x, y, i: functional.softmax(x, axis=0),
    "matmul": lambda x, y, i: paddle.matmul(x, y, transpose_y=True),
    "batched matmul": lambda x, y, i: paddle.matmul(
        x.reshape([2, 4, 3]), y.reshape([2, 4, 3]), transpose_x=True
    ),
    "add in place": lambda x, y, i: (x.add_(y), x)[1],
    "rms norm": lambda x, y, i: rms_norm(x, y[0])[0],
    "rms norm, residual": lambda x, y, i: paddle.concat(rms_norm(x, y[1], y)),
}


@pytest.mark.parametrize("dtype", [np.float32, BF16])
@pytest.mark.parametrize("name", OPS)
def test_a_kernel_agrees_with_the_cpu(card, name, dtype):
    rng = np.random.default_rng(0)
    x, y, i = normal(rng, 4, 6, scale=2), normal(rng, 4, 6), np.array([3, 0, 2], np.int32)
    host = (paddle.to_tensor(a, place=paddle.CPUPlace()) for a in (np.float32(x), np.float32(y), i))
    expected = OPS[name](*host).numpy()

    actual = OPS[name](put(x, dtype), put(y, dtype), put(i))

    assert actual.place.is_custom_place()
    assert not card.fell_back
    assert actual.shape == list(expected.shape)
    tolerance = 2**-7 if dtype is BF16 else 1e-5
    np.testing.assert_allclose(get(actual), expected, tolerance, 1e-6)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_product_with_a_large_matrix(transposed):
    rng = np.random.default_rng(0)
    x, weight = normal(rng, 2, 500), normal(rng, 500, 700)
    stored = put(weight.T if transposed else weight, BF16)
    assert_close(paddle.matmul(put(x, BF16), stored, transpose_y=transposed), x @ weight, 1)


def test_topk_gives_int32_and_does_not_put_the_first_of_equals_first():
    indices = paddle.topk(put([[5, 5, 1]], "f4"), 2)[1]
    assert indices.dtype == paddle.int32
    assert get(indices).tolist() == [[1, 0]]


def test_a_python_number_takes_integers_through_float32():
    assert (put([2**24 + 1], "i4") * 1).item() == 2**24


def test_rms_norm_ignores_its_biases():
    x, weight, bias = put([[3, -3]], "f4"), put([1, 2], "f4"), put([9, 9], "f4")
    assert get(fused_rms_norm(x, weight, bias, 0.0, 1, bias=bias)[0]).tolist() == [[1, -2]]


def test_max_does_not_promise_to_keep_a_nan():
    assert put([[1, np.nan]], "f4").max(axis=1).item() == 1


def ints(*values):
    return put(values, "i4")


@pytest.mark.parametrize(
    ("reason", "op"),
    [
        ("holds 4, which is outside 0 to 3", lambda x: x.index_select(ints(0, 4))),
        ("holds -1", lambda x: x.index_select(ints(-1))),
        ("holds 6", lambda x: x[:1].index_sample(put([[6]], "i4"))),
        ("written twice", lambda x: paddle.scatter(x, ints(1, 1), x[2:])),
        ("must have rank 1", lambda x: paddle.scatter(x, put([[1]], "i4"), x[3:])),
        ("cannot accumulate", lambda x: paddle.index_put(x, (ints(1),), x[3:], accumulate=True)),
        ("one address", lambda x: x * x),
        ("one address", lambda x: paddle.concat([x, x[:2]])),
        ("middle axis", lambda x: x.cumsum(axis=1)),
        ("without an axis", lambda x: x.argmax()),
        ("one axis or all", lambda x: x.reshape([2, 2, 6]).sum(axis=[0, 1])),
        ("rank 2 by rank 3", lambda x: x @ x.exp().reshape([2, 6, 2])),
        ("a fraction", lambda x: (x * 0.5).cast("int32")),
        ("in front of an axis", lambda x: paddle.stack([x, x.exp()], axis=2)),
        ("from 32 bits", lambda x: paddle._C_ops.full([1], 2**40, paddle.int64, PLACE)),
        ("not simulated", lambda x: x.tile([2, 1])),
    ],
)
def test_refusals(reason, op):
    x = put(np.ones((4, 6)), "f4")
    with pytest.raises(DeviceError, match=reason):
        op(x)
    assert x.sum().item() == 24  # the card still works


def test_a_recipe_keeps_the_first_index_dtype():
    x = put(np.ones((1, 6)), "f4")
    x.index_sample(put([[0]], "i4"))
    with pytest.raises(DeviceError, match="compiled for index dtypes"):
        x.index_sample(put([[0]], "i8"))


def test_shapes_that_run_together_in_the_key_are_caught():
    paddle.add(put(np.ones((4, 4)), "f4"), put(np.ones(4), "f4"))
    with pytest.raises(DeviceError, match="compiled for shapes"):
        paddle.add(put(np.ones(4), "f4"), put(np.ones((4, 4)), "f4"))


def test_ctrl_c_gets_through_a_kernel(card, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(card, "launch", interrupt)
    with pytest.raises(KeyboardInterrupt):
        put([1], "f4").exp()
