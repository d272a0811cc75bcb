"""The card's limits, most of which it passes in silence."""

import ctypes
import struct

import numpy as np
import paddle
import pytest

from hpu_runner.errors import DeviceError
from hpu_runner.ops.sim import plugin
from hpu_runner.ops.sim.card import Card
from hpu_runner.ops.sim.vendor import Vendor
from tests.support.card_tensors import BF16, PLACE, get, put


def empty(*shape, dtype="bfloat16"):
    return paddle.empty(shape, dtype, device=PLACE)


def attend(vendor, queries, keys, make=empty):
    return vendor.fused_sdpa_proj_t(
        make(1, queries, 1, 2), make(2, 1, keys, 1, 2), make(1, 1, queries, keys),
        None, make(2, 2), 1.0, False, 0,
    )  # fmt: skip


def ones(*shape):
    return put(np.ones(shape), BF16)


def memory_stats():
    """(total, free), as Paddle's DeviceManager reports them for card 0 of the first plugin."""
    library, total, free = ctypes.CDLL("libphi_core.so"), ctypes.c_size_t(), ctypes.c_size_t()
    stats = library._ZN3phi13DeviceManager11MemoryStatsERKNS_5PlaceEPmS4_
    stats(struct.pack("bbQ", 0, 9, 1), ctypes.byref(total), ctypes.byref(free))
    return total.value, free.value


@pytest.fixture
def dry():
    return Card(dry=True)


def test_a_mask_of_2_gib_gives_nan(dry):
    attend(Vendor(dry), 2**13, 2**17 - 128)
    assert not dry.gave_nan
    attend(Vendor(dry), 2**13, 2**17)
    assert dry.gave_nan == {"fused_sdpa_proj": 1}


def test_that_nan_is_in_the_result(vendor, monkeypatch):
    monkeypatch.setattr("hpu_runner.ops.sim.fused.sdpa.MASK_PLANE_LIMIT", 64)
    assert (get(attend(vendor, 4, 7, ones)) == 2).all()
    assert np.isnan(get(attend(vendor, 4, 8, ones))).all()


def test_a_launch_without_workspace_is_skipped_and_leaves_stale_memory(card, vendor):
    shared = plugin.load().shared
    attend(vendor, 256, 256, lambda *shape: ones(*shape) * 3)  # Paddle keeps the memory for these
    other = Card()
    shared.tally.contents.memory_total = shared.memory_used + 256 * 256
    assert not (get(attend(Vendor(other), 256, 256, ones)) == 2).all()
    assert (get(attend(Vendor(other), 128, 128, ones)) == 2).all()
    assert (other.skipped, card.skipped) == ({"fused_sdpa_proj": 1}, {})


def test_paddle_reports_the_cards_size_and_the_workspace_is_not_free(dry):
    total, free = memory_stats()
    assert total / 2**30 == pytest.approx(94.62)
    attend(Vendor(dry), 2**10, 2**16)
    paddle.device.empty_cache()
    assert dry.workspace == pytest.approx(2 * 2**26, rel=1e-3)
    assert free - memory_stats()[1] == pytest.approx(dry.workspace, abs=free * 1e-4)


def test_a_launch_holds_1024_tensors(dry):
    def route(experts):
        Vendor(dry).fused_gate_moe(
            empty(1, 8), empty(8, experts, dtype="float32"), None,
            empty(experts, 8, 16), empty(experts, 8, 8), 2, True, False, "silu", 0, experts - 1, 64,
        )  # fmt: skip

    route(510)
    with pytest.raises(DeviceError, match="1025 tensors overrun"):
        route(511)
    with pytest.raises(DeviceError, match="1025 tensors overrun"):
        paddle.concat([empty(1) for _ in range(1024)])


def mix(vendor, held, tokens=1, size=8):
    vendor.mixture_of_experts(
        empty(tokens, size), empty(tokens, 2, dtype="int32"), empty(tokens, 2),
        [empty(size, 2 * size) for _ in range(held)], [empty(size, size) for _ in range(held)],
        False, "silu", 0, held - 1, False, 64,
    )  # fmt: skip


def test_a_mixture_with_the_callers_routing_holds_one_expert_fewer(dry):
    mix(Vendor(dry), 509)
    with pytest.raises(DeviceError, match="1025 tensors overrun"):
        mix(Vendor(dry), 510)


def test_a_rank_pays_for_its_share_of_the_tokens():
    def seconds(num_experts):
        vendor = Vendor(Card(dry=True))
        vendor.num_experts = num_experts
        mix(vendor, 4, tokens=16384, size=2048)
        return vendor.card.times().card[0]

    assert seconds(4) == pytest.approx(4 * seconds(16), rel=0.05)
