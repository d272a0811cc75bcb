"""Profiling a real runner, switched on by its variables alone."""

import json
from collections import Counter
from itertools import pairwise
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest

from hpu_runner import Engine, SamplingParams, profiling
from hpu_runner.cli import profile_plan
from hpu_runner.ops.contract import BackendOptions, OpMaker
from hpu_runner.ops.registry import create_backend
from hpu_runner.ops.timed import time_ops
from hpu_runner.profiling.reports.holdout import Holdout
from hpu_runner.profiling.trace import for_perfetto
from hpu_runner.verify.bench import limits_for
from tests.support.driving import finish, make_runner, prompt_of, request
from tests.support.profiles import LIMITS, STAGES, read_records, record, write_records

SIM = {"backend": "sim", "dtype": "bfloat16", "max_model_len": 64, "max_num_batched_tokens": 64}


@pytest.fixture
def runner(checkpoint, monkeypatch):
    def make(variables, model="llama", **settings):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            return make_runner(checkpoint(model), **settings)

    return make


def serve(runner, length=9, tokens=6):
    said = finish(runner, request("a", prompt_of(length), range(8), max_tokens=tokens)).tokens
    runner.close()
    return said


@pytest.mark.parametrize("sync", ["0", "1"])
def test_one_needless_sync_is_named(runner, cli, monkeypatch, sync):
    variables = {"HPU_PERF_BREAKDOWN_SYNC_MODE": sync, "HPU_WARMUP_BUCKET": "0"}
    before, again, after = (runner(variables | {"HPU_PROFILE_LOG": log}, **SIM) for log in "abc")
    gather = after.backend.gather_rows

    def gather_and_wait(hidden, output):
        rows = gather(hidden, output)
        after.backend.synchronize()
        return rows

    monkeypatch.setattr(after.backend, "gather_rows", gather_and_wait)
    for each in (before, again, after):
        serve(each)  # too few steps for times to have a say
    assert cli("compare", "a", "b").exit_code == 0
    result = cli("compare", "a", "c")
    assert result.exit_code == 1
    assert "RebuildPadding: host_syncs rose from 0 to 6 in 6 like steps" in result.stdout
    assert json.loads(cli("compare", "a", "c", "--json").stdout)["regressions"] == [STAGES[2]]


def test_a_fitted_plan_loads_and_pads_as_its_replay_said(runner, cli, monkeypatch):
    said = serve(runner({"HPU_PROFILE_LOG": "a"}, **SIM), length=35)
    # One request could neither fit a plan nor judge it, and padding costs a tiny model no time.
    every_step = np.arange(6)
    monkeypatch.setattr(profile_plan, "hold_out", lambda *_: Holdout(every_step, every_step, 100))
    times = {"default": [2] * 3, "thinned": [2] * 3, "fitted": [1] * 3}
    monkeypatch.setattr(profile_plan, "_calculate", lambda *_: {"model": "m", "steps_s": times})
    result = json.loads(cli("plan", "a", "--budget", 8, "--save", "plan.json", "--json").stdout)
    assert result["buckets"]["fitted"] <= 8
    assert result["padding"]["recorded"] == result["padding"]["default"]
    assert result["padding"]["recorded"]["encoder_tokens"]["padded"] == 64

    fitted = runner({"HPU_PROFILE_LOG": "b"}, **SIM, bucket_plan="plan.json", strict_shapes=True)
    assert serve(fitted, length=35) == said
    report = profiling.report("b")
    assert report["padding"]["encoder_tokens"] == {"real": 35, "padded": 48, "share": 0.270833}
    assert result["padding"]["fitted"].items() <= report["padding"].items()
    assert report["warmup"]["steps"] > 0 == report["new_shapes"]["count"]
    assert report["device"]["host_syncs"] == {"PostProcessing": 6}
    assert "B's buckets are better for this traffic" in cli("compare", "a", "b").stdout
    assert json.loads(cli("compare", "b", "a", "--json").stdout)["regressions"] == ["padding"]
    assert "prefill tokens        45.3%    45.3%   27.1%" in cli("plan", "a").stdout


def engine_report(checkpoint, monkeypatch, batches, params, **settings):
    monkeypatch.setenv("HPU_PROFILE_LOG", "a")
    common = {"backend": "cpu", "threads": 1, "block_size": 4, "max_model_len": 64}
    with Engine.from_pretrained(checkpoint("llama"), **common, **settings) as engine:
        for prompts in batches:
            engine.generate(prompts, SamplingParams(ignore_eos=True, **params))
    return profiling.report("a")


def test_a_report_knows_the_run_its_prefix_hits_and_its_full_slots(checkpoint, monkeypatch):
    first, *others = ([*range(10, 18), own, 5] for own in range(20, 27))
    report = engine_report(
        checkpoint, monkeypatch, [[first], others], {"max_tokens": 10}, max_num_seqs=2
    )
    assert (report["models"], report["backends"]) == ([str(checkpoint("llama"))], ["cpu"])
    assert report["work"]["prefix_hit_rate"] == pytest.approx(6 * 8 / 70, abs=1e-6)
    assert (report["work"]["decode_tokens"], report["work"]["recomputed_tokens"]) == (7 * 9, 0)
    findings = " ".join(report["findings"])
    assert "raise max_num_seqs from 2" in findings and "Gaudi" not in findings


def test_preemptions_are_found(checkpoint, monkeypatch):
    prompts, settings = [[5] * 4, [6] * 4], {"num_blocks": 8, "enable_prefix_caching": False}
    report = engine_report(checkpoint, monkeypatch, [prompts], {"max_tokens": 24}, **settings)
    assert report["work"]["recomputed_tokens"] == 16  # half of the cache, when both needed more
    assert "raise num_blocks from 8" in " ".join(report["findings"])


def test_beams_are_neither_prefix_hits_nor_preemptions(checkpoint, monkeypatch):
    work = engine_report(checkpoint, monkeypatch, [[[5] * 9]], {"max_tokens": 6, "num_beams": 3})[
        "work"
    ]
    assert (work["prefix_hit_rate"], work["recomputed_tokens"]) == (0, 0)


def test_what_no_plan_can_be_made_from(cli):
    Path("text").write_text("Sampler execution time(ms): 0.1, BT=132\n")
    write_records(Path("two"), [record(), record(limits=LIMITS | {"block_size": 32})])
    write_records(Path("good"), [record()])
    write_records(Path("large"), [record((513, 33, 0, 0))])
    for words, message in [
        (["text"], "only padded sizes"),
        (["two"], "block_size 16 and 32"),
        (["large"], "larger than these limits"),
        (["good", "--budget", 1], "at least 3 buckets"),
        (["good", "--save", "good"], "good is an input"),
    ]:
        result = cli("plan", *words)
        assert result.exit_code == 2
        assert message in result.stderr


def test_op_costs_follow_from_the_models_sizes(runner, checkpoint):
    serve(runner({"HPU_PROFILE_OPS": "1", "HPU_PROFILE_LOG": "a"}), length=9)
    config = json.loads((checkpoint("llama") / "config.json").read_text())
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    head_dim = config.get("head_dim") or hidden // heads
    queries, keys = heads * head_dim, config["num_key_value_heads"] * head_dim
    mlp, attention = 3 * hidden * config["intermediate_size"], 2 * hidden * (queries + keys)
    last = config["num_hidden_layers"] - 1
    prefill, decode = read_records(Path("a"))[:2]
    for step, tokens, seen, pairs in ((prefill, 9, 9, 45), (decode, 1, 10, 10)):
        costs = {(op, layer): cost for op, layer, _, *cost in step["ops"]}
        assert costs["mlp", last] == [4 * (mlp + 2 * tokens * hidden), 2 * tokens * mlp]
        assert costs["attention", last] == [
            4 * (attention + 2 * tokens * hidden + 2 * seen * keys),
            2 * tokens * attention + 4 * pairs * queries,
        ]
        assert costs["head", None][1] == 2 * hidden * config["vocab_size"]
        assert 0 < sum(op[2] for op in step["ops"]) <= step["wall_ms"]


@pytest.mark.parametrize(
    ("model", "settings", "op"),
    [
        ("qwen3_moe", {}, "experts"),
        ("gpt2", {"backend": "reference"}, "head"),
        ("llama", SIM, "mlp"),
    ],
)
def test_the_breakdown_changes_no_token(runner, model, settings, op):
    settings = {"max_model_len": 64} | settings
    said = serve(runner({"HPU_PROFILE_OPS": "1", "HPU_WARMUP_BUCKET": "0"}, model, **settings))
    assert said == serve(runner({"HPU_WARMUP_BUCKET": "0"}, model, **settings))
    ops = profiling.report("log/hpu_model_runner_profile.log")["ops"]
    assert any(entry["op"] == op and entry["gflop_per_s"] > 0 for entry in ops)


def test_the_breakdown_times_an_op_that_it_has_never_heard_of(monkeypatch):
    monkeypatch.setattr(OpMaker, "shift", lambda _, by: lambda x: x + by, raising=False)
    profiler, backend = MagicMock(), create_backend("cpu", BackendOptions(limits_for(4), "float32"))
    shift = time_ops(backend, profiler).shift(by=2)
    profiler.add_op.assert_not_called()
    assert shift(3) == 5
    [[(name, layer, _, *cost)], _] = profiler.add_op.call_args
    assert (name, layer, cost) == ("shift", None, [0, 0])


def traced_stages(tmp_path):
    [file] = [path for path in tmp_path.rglob("*") if path != tmp_path / "profile"]
    assert file.parent.name == "profile"
    events = [e for e in json.loads(file.read_text())["traceEvents"] if e["name"] in STAGES]
    events.sort(key=lambda event: event["ts"])
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(events))
    return Counter(event["name"] for event in events)


def test_the_trace_holds_its_window_of_serving_steps(runner, tmp_path):
    traced = runner({"HABANA_PROFILE": "1", "PROFILE_START": "1", "PROFILE_END": "3"}, **SIM)
    assert not list((tmp_path / "profile").iterdir())  # warmup has run
    finish(traced, request("a", prompt_of(9), range(8)))
    assert traced_stages(tmp_path) == dict.fromkeys(STAGES, 2)


def test_stopping_the_trace_twice(runner, tmp_path):
    traced = runner({"HABANA_PROFILE": "1", "PROFILE_END": "100"})
    traced.execute_model([request("a", prompt_of(9))])
    traced.execute_model()
    traced.execute_model()
    for _ in range(2):
        traced._profiler._trace.stop()
    assert traced.execute_model().sampled_token_ids[0]
    traced.close()
    assert traced_stages(tmp_path) == dict.fromkeys(STAGES, 3)


def test_two_traces_of_one_second_are_both_kept(runner, tmp_path, monkeypatch):
    monkeypatch.setattr("time.strftime", lambda *_: "20260101_120000")
    for _ in range(2):
        serve(runner({"HABANA_PROFILE": "1"}))
    traces = list((tmp_path / "profile").glob("rank0_*.paddle_trace.json"))
    assert [bool(json.loads(path.read_text())["traceEvents"]) for path in traces] == [True, True]


def test_a_second_runner_goes_untraced_and_says_so(runner, caplog):
    first, second = (runner({"HABANA_PROFILE": "1"}) for _ in range(2))
    first.execute_model([request("a", prompt_of(9))])
    assert serve(second)
    first.close()
    assert "already in use" in caplog.text


def test_rounding_leaves_no_overlap_for_perfetto_to_drop():
    def event(name, start, end):
        times = {"start_time": f"{start} us", "end_time": f"{end} us"}
        return {"name": name, "ph": "X", "ts": 1000 + int(start), "dur": end - start, "args": times}

    trace = {"traceEvents": [event("a[1.400 us]", 0.2, 1.6), event("b[2.0 us]", 1.7, 3.7), {}]}
    events = for_perfetto(trace)["traceEvents"]
    assert [(e["name"], e["ts"], e["dur"]) for e in events] == [("a", 1000, 1), ("b", 1001, 2)]


@pytest.mark.parametrize(("steps", "kinds"), [(None, "pddd"), (range(1, 3), "dd")])
def test_a_profile_can_be_asked_for_while_serving(runner, tmp_path, steps, kinds):
    serving, folder = runner({}), tmp_path / "asked"
    finish(serving, request("before", prompt_of(9), max_tokens=2))
    unprofiled = serving.stage_seconds
    serving.start_profile(folder, steps)
    finish(serving, request("during", prompt_of(9), max_tokens=4))
    serving.stop_profile()
    assert all(0 < unprofiled[stage] < serving.stage_seconds[stage] for stage in STAGES)
    serve(serving)

    (log,), (trace,) = folder.glob("*.log"), folder.glob("*.paddle_trace.json")
    assert "".join(step["kind"][0] for step in read_records(log)) == kinds
    events = json.loads(trace.read_text())["traceEvents"]
    assert sum(event["name"] == "Model" for event in events) == len(kinds)
