"""Each counter moves when it should, and only then."""

import numpy as np
import paddle
import pytest

from hpu_runner.errors import ConfigError, DeviceError
from hpu_runner.forward_meta.shapes import Limits
from hpu_runner.ops import sim
from hpu_runner.ops.contract import BackendOptions
from hpu_runner.ops.sim import card as card_module
from hpu_runner.ops.sim import plugin
from hpu_runner.ops.sim.card import Card
from tests.support.card_tensors import BF16, PLACE, get, put

OPTIONS = BackendOptions(Limits(32, 2, 8, 4), "bfloat16")


def moved(card, action):
    before = card.counters()
    action()
    return {name: n - before[name] for name, n in card.counters().items() if n != before[name]}


def test_only_a_new_shape_or_dtype_compiles(card):
    small, other, large = (put(np.full(n, n + k), "f4") for n, k in ((4, 0), (4, 1), (5, 0)))
    narrow = put(np.ones(4), BF16)
    assert moved(card, small.exp) == {"recipes": 1, "launches": 1}
    assert moved(card, other.exp) == {"launches": 1}
    assert moved(card, large.exp) == {"recipes": 1, "launches": 1}
    assert moved(card, narrow.exp) == {"recipes": 1, "launches": 1}
    assert card.compiled == {"exp": 3}


def test_each_python_number_compiles_but_a_tensor_operand_does_not(card):
    x, two, three = put([1, 2], "f4"), put([2], "f4"), put([3], "f4")
    for factor in (2.0, 3.0, 2.0, two, three):
        x * factor
    assert card.compiled == {"scale": 2, "multiply": 1}


def test_views_are_free_until_one_with_gaps_is_used(card):
    x = put(np.arange(64 * 32).reshape(64, 32), "f4")
    assert moved(card, lambda: (x[3:9].reshape([-1]), x[:, 1:3], x.T, x.view("int32"))) == {}
    for start in (1, 2, 1):
        x[:, start : start + 2].exp()
    assert card.compiled == {"contiguous": 2, "exp": 1}


def test_the_least_recently_used_recipe_is_compiled_again(card, monkeypatch):
    monkeypatch.setattr(card_module, "RECIPE_CACHE_SIZE", 2)
    for size in (1, 2, 1, 3, 1, 2):
        put(np.ones(size), "f4").exp()
    assert card.compiled == {"exp": 4}


@pytest.mark.parametrize("read", [paddle.Tensor.item, paddle.Tensor.numpy, paddle.Tensor.cpu, bool])
def test_a_stray_read_is_a_sync(card, read):
    x = put([1], "f4").exp()
    assert moved(card, lambda: read(x)) == {"host_syncs": 1, "d2h_copies": 1}


def test_waits_with_no_launch_between_them_are_one_sync(card):
    x = put([1], "f4").exp()
    wait = paddle.device.current_stream(PLACE).synchronize
    assert moved(card, lambda: (wait(), x.item(), x.item())) == {"host_syncs": 1, "d2h_copies": 2}
    assert moved(card, lambda: (x.exp(), wait(), x.exp(), wait()))["host_syncs"] == 2


def test_only_a_blocking_upload_is_a_sync(card):
    x, host = put([1], "f4").exp(), paddle.to_tensor([1.0], place=paddle.CPUPlace())
    assert moved(card, lambda: host._copy_to(PLACE, True)) == {"h2d_copies": 1, "host_syncs": 1}
    x.exp()
    assert moved(card, lambda: host._copy_to(PLACE, False)) == {"h2d_copies": 1}


def test_a_second_upload_in_flight_is_refused():
    host = paddle.to_tensor([1.0], place=paddle.CPUPlace())
    host._copy_to(PLACE, False).item()
    host._copy_to(PLACE, False)
    with pytest.raises(DeviceError, match="one staging buffer"):
        host._copy_to(PLACE, False)


@pytest.mark.parametrize(
    ("kernel", "dtype", "op", "expected"),
    [
        ("clip", "f4", lambda x: x.clip(2, 2), [2, 2]),
        ("argsort", "f4", paddle.argsort, [1, 0]),
        ("flip", "f4", lambda x: x.flip(0), [1, 3]),
        ("square", "f4", paddle.square, [9, 1]),
        ("add", "i8", lambda x: x + x, [6, 2]),
        ("concat", "i4", lambda x: paddle.concat([x, x]), [3, 1, 3, 1]),
        ("gather", "i4", lambda x: paddle.gather(x, put([1], "i4")), [1]),
        ("randint", "i4", lambda x: paddle._C_ops.randint(7, 8, [1], x.dtype, PLACE), [7]),
    ],
)
def test_a_kernel_or_dtype_that_the_plugin_lacks_falls_back(card, kernel, dtype, op, expected):
    assert get(op(put([3, 1], dtype))).tolist() == expected
    assert card.counters()["cpu_fallbacks"] == 1
    assert card.fell_back == {kernel: 1}


def test_work_on_the_host_counts_for_nothing(card):
    x = paddle.to_tensor([3.0, 1.0], place=paddle.CPUPlace())
    assert (x * x).clip(2, 4).sort().sum().item() == 6
    assert not any(card.counters().values())


def test_each_card_has_its_own_recipes_and_counts(card):
    x = put([1], "f4")
    x.exp()
    other = Card()
    x.exp()
    card.use()
    x.exp()
    assert (card.compiled, card.counters()["launches"]) == ({"exp": 1}, 2)
    assert (other.compiled, other.counters()["launches"]) == ({"exp": 1}, 1)


def test_two_back_ends_are_charged_apart():
    first, second = sim.create(OPTIONS), sim.create(OPTIONS)
    for backend, times in ((first, 1), (second, 2), (first, 2)):
        x = backend.from_host(np.ones((2, 4), np.float32))
        for _ in range(times):
            backend.add(x, x)
    assert [(b.counters()["recipes"], b.counters()["launches"]) for b in (first, second)] == [
        (1, 3),
        (1, 2),
    ]


def test_the_memory_has_the_size_that_is_set(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("HPU_RUNNER_SIM_MEMORY_MB", "64")
        assert sim.create(OPTIONS).free_memory() < 64 << 20
        with pytest.raises(OSError, match="CustomDevice error"):
            paddle._C_ops.empty([1 << 40], paddle.uint8, PLACE)
        patch.setenv("HPU_RUNNER_SIM_MEMORY_MB", "lots")
        with pytest.raises(ConfigError, match="MEMORY_MB must be a whole number"):
            sim.create(OPTIONS)
    assert sim.create(OPTIONS).free_memory() > 64 << 20


def test_a_kernel_that_finds_the_card_full_fails_and_the_next_one_runs(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(plugin.load().shared.tally.contents, "memory_total", 0)
        paddle.device.empty_cache()
        with pytest.raises(OSError, match="CustomDevice error"):
            paddle.full([1 << 27], 0.0, "bfloat16", device=PLACE)
    assert get(paddle.full([2], 3.0, "bfloat16", device=PLACE)).tolist() == [3, 3]
