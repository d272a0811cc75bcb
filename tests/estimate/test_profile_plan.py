"""`profile plan` offers a fitted plan only if it is faster on requests that it never saw."""

import json
import random
from collections import deque
from contextlib import closing
from dataclasses import asdict, replace

import numpy as np
import pytest

from hpu_runner import Request, RunnerConfig, SamplingParams, profiling
from hpu_runner.cli import profile_plan
from hpu_runner.estimate import replay
from hpu_runner.forward_meta.buckets.plan import BucketPlan
from hpu_runner.forward_meta.buckets.planner import plan_buckets
from hpu_runner.forward_meta.shapes import Limits, StepShape
from hpu_runner.model_runner.dry import dry_runner
from hpu_runner.profiling.reports.holdout import hold_out
from hpu_runner.profiling.reports.read import read_steps
from tests.support.profiles import record, write_records

LIMITS = Limits(max_model_len=2048, max_num_seqs=16, max_num_batched_tokens=1024, block_size=128)
DEFAULT = plan_buckets(LIMITS, {})


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setenv("HPU_WARMUP_BUCKET", "0")
    monkeypatch.setattr(profile_plan, "_REPLAYED_STEPS", 40)


def chats(count, seed):
    rng = random.Random(seed)
    return [(min(int(rng.lognormvariate(5.5, 0.7)), 900), rng.randint(2, 60)) for _ in range(count)]


def steps_of(requests):
    """Continuous batching of (prompt, answer) lengths. Yields each step's need and requests."""
    waiting, running = deque(enumerate(requests)), {}
    while waiting or running:
        decode = [len(running), sum(-(-length // 128) for length, _ in running.values())]
        prefill = [0, 0]
        if waiting and len(running) < LIMITS.max_num_seqs:
            number, (prompt, answer) = waiting.popleft()
            prefill, running[number] = [prompt, -(-prompt // 128)], (prompt, answer)
        yield StepShape(*prefill, *decode), set(running)
        running = {key: (n + 1, left - 1) for key, (n, left) in running.items() if left > 1}


@pytest.fixture
def profile_of(tmp_path):
    def write(requests, **more):
        more |= {"limits": asdict(LIMITS)}
        records = [
            record(need, DEFAULT.fit(need), output_rows=[len(ids), 16], running=len(ids), **more)
            for need, ids in steps_of(requests)
        ]
        return write_records(tmp_path / "run.jsonl", records)

    return write


@pytest.fixture
def plan_for(command, profile_of, tmp_path):
    def run(requests, *flags, **more):
        log, path = profile_of(requests, **more), tmp_path / "plan.json"
        result = command("profile", "plan", log, "--json", *flags, save=path)
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout), BucketPlan.load(path, LIMITS)

    return run


def padded_blocks(plan, requests):
    needs = [need for need, _ in steps_of(requests)]
    return sum(max(plan.fit(need).decode_blocks - need.decode_blocks, 0) for need in needs)


@pytest.mark.parametrize("count", [9, 80, 400])
def test_the_saved_plan_pads_fresh_traffic_no_more_than_the_default(plan_for, count):
    _, plan = plan_for(chats(count, seed=1))
    fresh = chats(1000, seed=2)
    assert padded_blocks(plan, fresh) <= 1.05 * padded_blocks(DEFAULT, fresh)


@pytest.mark.parametrize(("count", "enough"), [(80, False), (260, True)])
def test_the_report_advises_it_just_when_there_is_enough_traffic(plan_for, tmp_path, count, enough):
    result, plan = plan_for([(520, 3)] * count)
    findings = " ".join(profiling.report(tmp_path / "run.jsonl")["findings"])
    assert ("profile plan" in findings) == result["is_fitted"] == enough
    assert ("Too little traffic" in result["verdict"]) == (plan == DEFAULT) == (not enough)


def test_prompts_of_one_length_win_a_bucket(plan_for, command, tmp_path):
    result, plan = plan_for([(520, 1)] * 260)
    times = result["calculated"]["steps_s"]
    assert (DEFAULT.fit(StepShape(520, 5))[0], plan.fit(StepShape(520, 5))[0]) == (640, 528)
    assert 528 / 640 < times["fitted"][0] / times["default"][0] < 0.9
    assert plan.shared == DEFAULT.shared
    assert result["buckets"]["fitted"] <= result["buckets"]["default"]
    text = " ".join(command("profile", "plan", tmp_path / "run.jsonl").stdout.split())
    assert "not measured. Use the fitted plan." in text


def test_a_plan_for_traffic_that_then_changed_is_not_offered(plan_for):
    result, plan = plan_for([(520, 1)] * 130 + [(630, 1)] * 130)
    assert "does not win" in result["verdict"] and plan == DEFAULT


def test_less_padding_is_no_win_where_it_saves_no_time(plan_for, llama):
    small = llama(hidden_size=256, intermediate_size=512, vocab_size=1000, num_attention_heads=8)
    result, plan = plan_for([(520, 1)] * 260, model=str(small), backend="cpu")
    assert result["calculated"]["model"] == str(small)
    assert not result["is_fitted"] and plan == DEFAULT


def test_a_smaller_budget_is_kept_and_its_price_is_told(plan_for):
    result, plan = plan_for(chats(400, seed=3), "--budget", 12)
    assert len(plan.warmup_shapes()) <= 12
    assert "of the time of the whole default plan" in result["verdict"]


def test_the_judged_steps_are_of_other_requests(profile_of):
    requests = chats(400, seed=4)
    steps, ids = read_steps([profile_of(requests)]), [ids for _, ids in steps_of(requests)]
    split = hold_out(steps, steps.details)
    fitted, judged = (set().union(*(ids[at] for at in side)) for side in split[:2])
    assert len(fitted) == 200 and len(judged) > 150 and not fitted & judged


def test_a_replay_takes_the_time_of_the_steps_that_it_stands_for(llama):
    model, params = llama(num_hidden_layers=3), SamplingParams(ignore_eos=True)
    with closing(dry_runner(RunnerConfig(model=model, **asdict(LIMITS)))) as runner:
        before = runner.card.times()
        runner.execute_model([Request("a", [1] * 300, params, [0, 1, 2])])
        runner.execute_model(
            [Request("b", [1] * 900, params, range(3, 11), num_computed_tokens=700)]
        )
        runner.execute_model()
        spent = runner.card.times() - before
    needs = [((300, 3, 0, 0), 1), ((200, 8, 1, 3), 2), ((0, 0, 2, 11), 2)]
    steps = [replay.RecordedStep(StepShape(*need), rows) for need, rows in needs]
    _, [replayed] = replay.replay([DEFAULT], steps, str(model), 1)
    np.testing.assert_allclose(replayed.steps, spent.elapsed - spent.compiling, rtol=0.01)


def test_replayed_rows_share_no_prefix(llama):
    plan = plan_buckets(Limits(16384, 32, 32, 128), {})
    steps = [replay.RecordedStep(StepShape(0, 0, 32, 3200), 32)]
    model = str(llama(num_hidden_layers=1))
    _, times = replay.replay([plan, replace(plan, shared=())], steps, model, 1)
    assert plan.shared and times[0].steps == pytest.approx(times[1].steps)


@pytest.mark.parametrize("seed", range(4))
def test_any_step_that_the_limits_allow_can_be_replayed(llama, seed):
    rng = random.Random(seed)
    limits = Limits(rng.randint(2, 70), rng.randint(1, 6), rng.randint(1, 40), rng.choice([1, 8]))

    def step():
        need, outputs = np.zeros(4, int), 0
        for _ in range(rng.randint(1, limits.max_num_seqs)):
            end, left = rng.randint(1, limits.max_model_len), limits.max_num_batched_tokens
            if left := left - need[0] - need[2]:
                decodes = 1 < end < limits.max_model_len and rng.random() < 0.5
                count = 1 if decodes else rng.randint(1, min(end, left))
                need[2 * decodes : 2 * decodes + 2] += count, -(-end // limits.block_size)
                outputs += 1 if decodes else rng.choice([0, 1, count])
        return replay.RecordedStep(StepShape(*need.tolist()), outputs)

    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
    windows = {"model_type": "qwen2", "use_sliding_window": True, **layers} if seed % 2 else {}
    model = str(llama(num_hidden_layers=2, **windows))
    named, [times] = replay.replay(
        [plan_buckets(limits, {})], [step() for _ in range(40)], model, 1
    )
    assert named == model and (times.steps > 0).all()
