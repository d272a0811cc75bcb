"""Calculated times, against sums worked out by hand from round figures."""

import json

import numpy as np
import paddle
import pytest

from hpu_runner.errors import ConfigError, DeviceError
from hpu_runner.ops.sim.card import Card
from hpu_runner.ops.sim.figures import GAUDI2, Figure, load_figures
from hpu_runner.ops.sim.vendor import Vendor
from tests.support.card_tensors import PLACE, put

FREE = 1e30  # a rate at which work takes no time


def card_with(**values):
    """A dry card on which only what `values` names takes time."""
    idle = {name: 0 if "seconds" in name else 1 for name in GAUDI2}
    idle |= {name: FREE for name in GAUDI2 if name.endswith(("bandwidth", "flops"))}
    figures = {n: Figure(*np.broadcast_to(v, 3), "assumed", "") for n, v in (idle | values).items()}
    return Card(dry=True, figures=figures)


def empty(*shape, dtype="bfloat16"):
    return paddle.empty(shape, dtype, device=PLACE)


def test_the_host_runs_ahead_until_it_reads():
    card, x = card_with(call_seconds=1, launch_seconds=[10, 0.5, 20], compile_seconds=100), empty(4)
    x.exp().exp().exp()
    assert card.times().host_clock.tolist() == [103] * 3
    x.numpy()
    card.spend_host_time(7)
    times = card.times()
    # Paddle waits for the stream, and then asks for the copy. In one case the host is the slower.
    assert card.reads().tolist() == [[132, 104.5, 162]]
    assert times.elapsed.tolist() == [139, 111.5, 169]
    assert times.host.tolist() == [111] * 3
    assert times.compiling.tolist() == [100] * 3
    assert times.card.tolist() == [30, 1.5, 60]
    assert times.card_idle.tolist() == [109, 110, 109]


def test_an_upload_waits_for_the_launch_queue_but_not_for_the_card():
    card, x = card_with(queue_seconds=1, launch_seconds=10), empty(4)
    x.exp().exp()
    paddle.ones([4], device="cpu")._copy_to(PLACE, False)
    assert card.times().host_clock[0] == 2


def test_a_read_on_another_stream_waits_for_its_event_alone():
    card, x, side = card_with(launch_seconds=10), empty(4), paddle.device.Stream(PLACE)
    first = x.exp()
    event = paddle.device.current_stream(PLACE).record_event()
    first.exp().exp()
    side.wait_event(event)
    with paddle.device.stream_guard(side):
        first.numpy()
    first.numpy()
    assert card.reads()[:, 0].tolist() == [10, 30]


def test_asking_after_an_event_waits_for_it():
    card = card_with(launch_seconds=10)
    empty(4).exp()
    assert paddle.device.current_stream(PLACE).record_event().query()
    assert (card.times().host_clock[0], card.counters()["host_syncs"]) == (10, 1)


def test_a_read_must_follow_the_upload_that_holds_the_staging_buffer():
    x, host, side = put([1], "f4"), paddle.ones([4], device="cpu"), paddle.device.Stream(PLACE)
    compute = paddle.device.current_stream(PLACE)

    def read_after(event):
        side.wait_event(event)
        with paddle.device.stream_guard(side):
            return x.item()

    too_early = compute.record_event()
    host._copy_to(PLACE, False)
    with pytest.raises(DeviceError, match="one staging buffer"):
        read_after(too_early)
    host._copy_to(PLACE, False)
    assert read_after(compute.record_event()) == 1
    host._copy_to(PLACE, False)


@pytest.mark.parametrize(
    ("rows", "seconds"), [(1, (512 + 16 + 32) * 2), (64, 64 * 16 * 32 * 2 / 4)]
)
def test_a_product_takes_the_longer_of_its_traffic_and_its_arithmetic(rows, seconds):
    card = card_with(peak_flops=8, flops_share=0.5, memory_bandwidth=4, memory_share=0.25)
    paddle.matmul(empty(rows, 16), empty(16, 32))
    assert card.times().card[0] == seconds


def test_a_gather_pays_for_what_it_takes_and_not_for_the_table():
    card = card_with(memory_bandwidth=1)
    paddle.index_select(empty(1000, 256), empty(3, dtype="int32"))
    assert card.times().card[0] == 2 * 3 * 512 + 3 * 4


@pytest.mark.parametrize(("causal", "share", "pairs"), [(False, 1, 192), (True, 0.75, 96)])
def test_attention_pays_for_every_score_of_every_row(causal, share, pairs):
    card = card_with(score_seconds=1, causal_share=0.75)
    queries, keys_values, mask = empty(3, 8, 4, 16), empty(2, 3, 8, 2, 16), empty(3, 1, 1, 8, 8)
    Vendor(card).fused_sdpa_proj_t(queries, keys_values, mask, None, empty(64, 32), 1, causal, 0)
    assert card.times().card[0] == pytest.approx(3 * 8 * 8 * 4 * share)
    assert card.attention_scores == pairs


def test_decoding_pays_for_every_listed_block():
    card = card_with(memory_bandwidth=1, block_moves=[2, 1, 3])
    caches = [empty(9, 4, 2, 16) for _ in range(2)]
    lists = [empty(5, dtype="int32") for _ in range(2)]
    Vendor(card).fused_flatpa_proj(
        empty(3, 1, 4, 16), *caches, *lists, empty(5, 3), empty(5, 4), empty(64, 32), 1
    )
    assert np.diff(card.times().card[[1, 0, 2]]).tolist() == [5 * 2 * (4 * 2 * 16 * 2)] * 2
    assert card.attention_scores == 5 * 4


def test_a_sum_sends_two_shares_over_each_link():
    card = card_with(link_bandwidth=10, collective_seconds=1)
    card.collective("all_reduce", 800, 8)
    card.collective("all_gather", 800, 8)
    assert card.seconds_by_op == {"all_reduce": 21, "all_gather": 81}


def test_between_nodes_each_card_sends_its_own_share():
    links = {"link_bandwidth": 10, "node_bandwidth": 5, "collective_seconds": 1, "node_seconds": 2}
    card = card_with(**links)
    card.collective("all_reduce", 800, 32, nodes=4)  # 200 to each peer, and 2 x 3/4 of 100 outside
    card.collective("all_gather", 800, 32, nodes=4)  # 3 x 800 outside, then 4 x 800 to each peer
    assert card.seconds_by_op == {"all_reduce": 3 + 20 + 30, "all_gather": 3 + 480 + 320}


def test_measured_figures_replace_the_assumptions(tmp_path, monkeypatch):
    path = tmp_path / "figures.json"
    path.write_text(json.dumps({"version": 1, "figures": {"compile_seconds": 2}}))
    monkeypatch.setenv("HPU_RUNNER_SIM_FIGURES", str(path))
    card = Card()
    put([1], "f4").exp()
    assert card.times().compiling.tolist() == [2, 2, 2]
    assert [n for n, f in card.figures.items() if f.source == "measured"] == ["compile_seconds"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "no file of figures"),
        ('{"version": 2, "figures": {}}', "version"),
        ('{"version": 1, "figures": {"peak_flops": 0}}', "peak_flops: .*greater than 0"),
        ('{"version": 1, "figures": {"speed": 1}}', "'speed' is not one of"),
    ],
)
def test_a_bad_file_of_figures_is_refused(tmp_path, text, message):
    (tmp_path / "figures.json").write_text(text)
    with pytest.raises(ConfigError, match=message):
        load_figures(tmp_path / "figures.json")
