"""The vendor's FP8 ops, against formulas that round where they do."""

import ml_dtypes
import numpy as np
import paddle
import pytest

from hpu_runner.errors import DeviceError
from hpu_runner.ops.sim import prices
from hpu_runner.ops.sim.figures import GAUDI2
from tests.support.card_tensors import BF16, assert_close, get, normal, put

HIDDEN, WIDTH = 64, 32
# Every magnitude of E4M3 up to 240, by its code.
GRID = np.array([(c % 8 + 8 * (c > 7)) * 2.0 ** (max(c // 8, 1) - 10) for c in range(120)])


def nearest(x):
    """Saturating, and half to the even code."""
    distances = abs(np.minimum(abs(x), 240)[..., None] - GRID) + 1e-12 * (np.arange(120) % 2)
    return np.sign(x) * GRID[distances.argmin(-1)]


def codes(values):
    return put(values.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)).view(paddle.float8_e4m3fn)


def scale(value, dtype=BF16):
    return put([value], dtype)


def as_bfloat16(x):
    return x.astype(BF16).astype(np.float64)


@pytest.fixture
def mlp():
    """Some inputs and some inner values are beyond their scales."""
    rng = np.random.default_rng(0)
    x = normal(rng, 5, HIDDEN)
    gate, up = (nearest(normal(rng, HIDDEN, WIDTH, scale=50)) for _ in range(2))
    down = nearest(normal(rng, WIDTH, HIDDEN, scale=50))
    g, u = (as_bfloat16(nearest(x * 128) / 128 @ w * d) for w, d in ((gate, 2**-8), (up, 2**-9)))
    inner = as_bfloat16(as_bfloat16(g / (1 + np.exp(-g))) * u)
    assert abs(x).max() * 128 > 240 < abs(inner).max() * 256
    return x, gate, up, down, nearest(inner * 256) / 256 @ down * 2**-7


def mlp_arguments(x, gate, up, down, _):
    return [
        put(x, BF16),
        *map(codes, (gate, up, down)),
        *map(scale, 2.0 ** np.r_[7, -8, -9, 8, -7]),
    ]


def test_the_mlp_rounds_and_saturates(vendor, mlp):
    assert_close(vendor.fused_mlp(*mlp_arguments(*mlp), False), mlp[-1], 1)


@pytest.mark.parametrize("routed", [False, True])
def test_an_expert_takes_descales_but_for_the_input_of_the_fused_router(vendor, mlp, routed):
    x, gate, up, down, expected = mlp
    weights = codes(np.hstack([gate, up])[None]), codes(down[None])
    by_output = [put([each], BF16) for each in (np.repeat([2**-8, 2**-9], WIDTH), [2**-7] * HIDDEN)]
    if routed:
        result = vendor.mixture_of_experts_fp8(
            codes(nearest(x * 128)), put(np.zeros((5, 1)), "i4"), put(np.ones((5, 1)), BF16),
            *([each[0]] for each in weights), scale(2**-7), [scale(2**-8)],
            *([each[0]] for each in by_output), False, "silu", 0, 0, False, 64,
        )  # fmt: skip
    else:
        result = vendor.fused_gate_moe_fp8(
            put(x, BF16), put(np.ones((HIDDEN, 1)), "f4"), None, *weights, scale(2**7),
            put(np.full((1, 1, 64), 2**-8), BF16), *by_output, 1, True, False, "silu", 0, 0, 64,
        )  # fmt: skip
    assert_close(result, expected, 1)


@pytest.mark.parametrize(
    ("at", "value", "reason"),
    [
        (8, lambda: None, "needs all of"),
        (6, lambda: None, "up_scale goes with"),
        (4, lambda: scale(1, "f4"), r"must be bfloat16 \[1\]"),
        (5, lambda: put(np.ones(WIDTH), BF16), r"must be bfloat16 \[1\]"),
        (3, lambda: put(np.ones((WIDTH, HIDDEN)), BF16), "must be float8"),
    ],
)
def test_refusals(vendor, mlp, at, value, reason):
    arguments = mlp_arguments(*mlp)
    arguments[at] = value()
    with pytest.raises(DeviceError, match=f"refuses fused_mlp: .*{reason}"):
        vendor.fused_mlp(*arguments, False)


def test_codes_beyond_240_are_no_numbers_and_a_plain_cast_does_not_saturate(card):
    assert not np.isfinite(get(codes(np.array([256.0, 448.0])).cast("bfloat16"))).any()
    there = put([0.3, 240, 1000], BF16).cast(paddle.float8_e4m3fn)
    assert get(there.cast("bfloat16")).tolist() == [0.3125, 240, np.inf]
    assert card.counters()["cpu_fallbacks"] == 0


@pytest.mark.parametrize("rows", [1, 4096])
def test_a_product_takes_half_the_time_whether_reading_or_multiplying_is_the_limit(rows):
    figures = {name: figure.central for name, figure in GAUDI2.items()}
    narrow, wide = (
        prices.work_seconds(prices.Cost([prices.product(rows, 4096, 4096, itemsize=n)]), figures)
        for n in (1, 2)
    )
    assert narrow / wide == pytest.approx(0.5, abs=0.005)
