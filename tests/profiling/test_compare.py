import json
from pathlib import Path

import numpy as np
import pytest

from hpu_runner.profiling.reports.compare import compare_steps
from hpu_runner.profiling.reports.steps import Steps
from tests.support.profiles import USUAL_MS, fastdeploy_step, record, write_records


def noisy(rng, steps=400, memory=0.0, spread=0.2, **factors):
    """Decode steps of one shape, whose log times follow a first-order autoregression."""
    noise = rng.normal(0, spread, steps)
    for index in range(1, steps):
        noise[index] = memory * noise[index - 1] + np.sqrt(1 - memory**2) * noise[index]
    zeros = np.zeros(steps, np.int32)
    stage_ms = {name: ms * np.exp(noise) * factors.get(name, 1) for name, ms in USUAL_MS.items()}
    return Steps(zeros, zeros + 1, np.ones((steps, 5), np.int32), zeros > 0, stage_ms, 0, 0)


def regressions(a, b):
    return compare_steps(a, b, threshold=0.1)["regressions"]


def test_a_slower_stage_is_named_and_a_faster_one_is_no_regression():
    rng = np.random.default_rng(0)
    a, b = noisy(rng), noisy(rng, ComputeLogits=1.3)
    comparison = compare_steps(a, b, threshold=0.1)
    assert comparison["regressions"] == ["ComputeLogits"]
    [row] = [row for row in comparison["times"] if row["stage"] == "ComputeLogits"]
    assert row["interval"][0] < 0.3 < row["interval"][1]
    assert regressions(b, a) == []


def test_slow_spells_are_noise_where_a_plain_t_test_sees_changes():
    rng, alarms, naive_alarms = np.random.default_rng(1), 0, 0
    for _ in range(100):
        a, b = (noisy(rng, memory=0.98, spread=0.3) for _ in "ab")
        alarms += bool(regressions(a, b))
        ratios = np.log(b.step_ms / a.step_ms)
        naive_alarms += ratios.mean() > max(np.log(1.1), 3.3 * ratios.std() / 20)
    assert alarms <= 2 and naive_alarms >= 20  # over 400 pairs of runs: 0.5% and 30%


def test_one_stall_neither_makes_a_change_nor_hides_one():
    rng = np.random.default_rng(2)
    stall = np.where(np.arange(400) == 77, 1000, 1)
    assert regressions(noisy(rng), noisy(rng, Model=stall)) == []
    assert "Model" in regressions(noisy(rng, Model=stall), noisy(rng, Model=1.3))


def test_a_change_to_one_step_in_ten_counts():
    rng = np.random.default_rng(3)
    sometimes = np.where(np.arange(400) % 10, 1, 20)
    a, b = noisy(rng, spread=0.02), noisy(rng, spread=0.02, Sampler=sometimes)
    assert regressions(a, b) == ["Sampler"]


def test_microseconds_in_a_tiny_stage_do_not():
    rng = np.random.default_rng(4)
    assert regressions(noisy(rng), noisy(rng, RebuildPadding=1.5)) == []


@pytest.mark.parametrize(("spread", "verdict"), [(0.02, "negligible"), (1.0, "unclear")])
def test_a_change_is_ruled_out_only_if_the_noise_could_not_hide_one(spread, verdict):
    rng = np.random.default_rng(5)
    rows = compare_steps(noisy(rng, spread=spread), noisy(rng, spread=spread), 0.1)["times"]
    assert [row["verdict"] for row in rows if row["stage"] == "Model"] == [verdict]


def compare(cli, a, b, *flags):
    return cli("compare", write_records(Path("a"), a), write_records(Path("b"), b), *flags)


def test_another_mix_of_shapes_is_no_change(cli):
    small, large = record(), record((0, 0, 8, 64), ms={"Model": 30})
    result = compare(cli, [small] * 90 + [large] * 10, [large] * 90 + [small] * 10, "--json")
    assert result.exit_code == 0
    assert json.loads(result.stdout)["steps"]["paired"] == 20
    # 420 ms, of 1,220 and of 2,980
    assert "only 34% of A's time and 14% of B's" in cli("compare", "a", "b").stdout


def test_the_exit_status_follows_the_threshold(cli):
    a, b = [record()] * 20, [record(ms={"Model": 9.2})] * 20
    result = compare(cli, a, b)
    assert result.exit_code == 1
    assert "Model: slower in decode steps, from 8.00 to 9.20 ms" in result.stdout
    assert compare(cli, a, b, "--threshold", 20).exit_code == 0


def test_too_few_steps_give_no_verdict(cli):
    result = compare(cli, [record()] * 3, [record(ms={"Model": 80})] * 3)
    assert result.exit_code == 0
    assert "too few to judge" in result.stdout


def test_fastdeploys_log_against_records(cli):
    Path("fd.log").write_text("".join(20 * fastdeploy_step()))
    result = cli("compare", "fd.log", write_records(Path("b"), [record()] * 20))
    assert "Model: faster in decode steps, from 18.5 to 8.00 ms" in result.stdout


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (record(sync=False), "sync mode"),
        (record((0, 0, 8, 16)), "no shape in common"),
        (record(ops=[["mlp", 0, 1, 0, 0]]), "HPU_PROFILE_OPS"),
    ],
)
def test_unlike_profiles_are_refused(cli, other, message):
    result = compare(cli, [record()], [other])
    assert result.exit_code == 2
    assert message in result.stderr


def under_plan(rows, blocks, model_ms=8, **other):
    """One workload of 3 decode rows on 9 to 12 blocks, in a bucket of this size."""
    needs = [(0, 0, 3, 9 + step // 5) for step in range(20)]
    return [record(need, (0, 0, rows, blocks), {"Model": model_ms}, **other) for need in needs]


def test_two_plans_on_a_card_are_judged_by_time(cli):
    a, b = under_plan(8, 16, backend="hpu"), under_plan(4, 16, model_ms=12, backend="hpu")
    result = compare(cli, a, b)
    assert result.exit_code == 1
    assert "B ran fewer decode rows: 80 against 160" in result.stdout
    assert "Model: slower in decode steps, from 8.00 to 12.0 ms" in result.stdout
    assert compare(cli, b, a).exit_code == 0


@pytest.mark.parametrize(
    ("bucket", "status", "words"),
    [((4, 64), 1, "are worse"), ((3, 12), 0, "are better"), ((3, 64), 0, "trades one kind")],
)
def test_two_plans_on_the_simulator_are_judged_by_padding(cli, bucket, status, words):
    a, b = under_plan(4, 16, backend="sim"), under_plan(*bucket, model_ms=80, backend="sim")
    result = compare(cli, a, b)
    assert result.exit_code == status
    assert words in result.stdout and "slower" not in result.stdout


def test_one_workload_under_other_limits_is_compared_as_a_whole(cli):
    result = compare(cli, [record()] * 20, [record((0, 0, 8, 32), ms={"Model": 13})] * 10)
    assert result.exit_code == 0
    assert "20 steps in A and 10 in B, and 0.200 s against 0.150 s (-25%" in result.stdout


def test_sync_mode_changes_nothing_on_the_cpu(cli):
    a, b = record(backend="cpu"), record(backend="cpu", sync=False, ms={"Model": 16})
    result = compare(cli, [a] * 20, [b] * 20)
    assert result.exit_code == 1 and "Gaudi" not in result.stdout
