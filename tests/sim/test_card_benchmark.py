"""The description of FastDeploy that `benchmarks.card` compares us with."""

import paddle  # noqa: F401  (it must load the plugin before the fused ops are imported)
import pytest

from benchmarks.card import fastdeploy_scheduler, fastdeploy_step
from benchmarks.card.fastdeploy_step import Settings, price, shape_of
from benchmarks.card.setting import Row
from benchmarks.card.traffic import Turn, Workload, write_turns
from hpu_runner.ops.sim.timeline import Timeline


# Central milliseconds that FastDeploy's own runner (8c3513a) took on a dry simulated card: of the
# card, and with the host's launches and copies.
@pytest.mark.parametrize(
    ("prefill", "lengths", "card", "elapsed"),
    [
        ([], [1001], 9.31, 11.04),
        ([], [1101] * 128, 30.41, 32.21),
        ([Row(128, 0)] * 16, [], 87.93, 93.44),
        ([Row(128, 6144)], [], 16.07, 19.13),
        ([Row(200, 1024)], [1001] * 50, 27.60, 32.04),
    ],
)
def test_the_list_costs_what_fastdeploys_own_runner_did(prefill, lengths, card, elapsed):
    listed = price(shape_of(prefill, lengths, Settings()), admitting=False)
    assert 1000 * listed.card[0] == pytest.approx(card, rel=0.005)
    assert 1000 * listed.elapsed[0] < elapsed


def test_pricing_each_step_alone_equals_one_timeline():
    turns = [each[:1] for each in write_turns(Workload(4, turns=2, pasting=0.5), seed=0)]
    shapes = list(fastdeploy_scheduler.shapes(turns, Settings(max_num_batched_tokens=1024)))
    timelines = [Timeline(case) for case in fastdeploy_step.CASES]
    for shape in shapes:
        events = [*fastdeploy_step.admit(shape), *fastdeploy_step.step(shape)]
        fastdeploy_step.play(events, shape, timelines)
    alone = sum(price(shape).elapsed for shape in shapes)
    assert [timeline.end for timeline in timelines] == pytest.approx(alone, rel=1e-9)


def test_its_chunks_end_on_blocks_and_a_later_turn_finds_the_answer_cached():
    first = list(range(1, 301))
    turns = [[Turn(0, first, 30), Turn(0, [*first, *[0] * 30, 5, 6], 1)]]
    shapes = list(fastdeploy_scheduler.shapes(turns, Settings(max_num_batched_tokens=200)))
    prefill = [(shape.length, shape.cached) for shape in shapes if shape.prefill_rows]
    assert prefill == [(192, 0), (128, 192), (64, 320)]
    assert sum(shape.decode_rows for shape in shapes) == 29
