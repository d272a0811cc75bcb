"""The timer and its files, driven by hand."""

import logging
import os
import re
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from hpu_runner import profiling
from hpu_runner.errors import ConfigError
from hpu_runner.profiling import step_profiler, writer
from hpu_runner.profiling.facts import StepFacts
from hpu_runner.profiling.files import RotatingFile
from hpu_runner.profiling.step_profiler import StepProfiler
from tests.support.profiles import LIMITS, STAGES, read_records

LOG = Path("a.log")


def facts():
    rows = np.int32(3)
    return StepFacts(
        "mixed", (100, 2, rows, 9), (128, 2, 4, 16), 4, 4, (2, 2, 16, 4), 4, 11, 64, True
    )


def make(rank=0, wait=lambda: None, counters=None, **variables):
    environ = {"HPU_PROFILE_LOG": str(LOG)} | variables
    return StepProfiler.from_env(
        rank=rank, world_size=2, wait=wait, limits=LIMITS, counters=counters, environ=environ
    )


def run(profiler, steps=1, warmup=False, work=lambda stage: None):
    for _ in range(steps):
        timer = profiler.begin_step(warmup)
        for stage in STAGES:
            with timer.stage(stage):
                work(stage)
        timer.end(facts)
    return profiler


def in_child(code):
    """Runs in this working folder, with this module's names."""
    root = str(Path(__file__).parents[2])
    head = f"import os, sys; sys.path.insert(0, {root!r})\n"
    head += "from tests.profiling.test_recording import *\n"
    command = [sys.executable, "-c", head + textwrap.dedent(code)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def spend(monkeypatch):
    """The timer's clock moves only by `spend(ms)`."""
    now = [0]
    monkeypatch.setattr(step_profiler, "perf_counter_ns", lambda: now[0])
    return lambda ms: now.append(now.pop() + round(ms * 1e6))


def test_off_touches_nothing(tmp_path):
    threads = threading.active_count()
    profiler = make(HPU_PROFILE_LOG="", wait=pytest.fail, counters=pytest.fail)
    timer = profiler.begin_step()
    with timer.stage("Model"):
        assert threading.active_count() <= threads
    timer.end(pytest.fail)
    assert not list(tmp_path.iterdir())


def test_messages_are_fastdeploys(spend):
    ms = dict(zip(STAGES, [0.21, 18.4, 0.03, 1.9, 0.1, 0.05], strict=True))
    run(make(), work=lambda stage: spend(ms[stage])).close()
    prefix = r"(?m)^INFO     \d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3} \d+ +\S+ "
    model = "Model execution time(ms): 18.4000, BT=132"
    assert re.sub(prefix, "", LOG.read_text()).splitlines() == [
        "_prepare_inputs time(ms): 0.2100, BT=132",
        f"{model}, block_list_encoder_shape=[2], block_indices_encoder_shape=[2]",
        f"{model}, block_list_decoder_shape=[16], block_indices_decoder_shape=[4]",
        "RebuildPadding execution time(ms): 0.0300, BT=132",
        "ComputeLogits execution time(ms): 1.9000, BT=132",
        "Sampler execution time(ms): 0.1000, BT=132",
        "PostProcessing execution time(ms): 0.0500, BT=132",
    ]


def test_a_record_has_the_documented_keys(spend):
    run(make(), work=lambda _: spend(1.5)).close()
    [record] = read_records(LOG)
    assert abs(record.pop("time") - time.time()) < 600
    assert record.pop("pid") == int(LOG.read_text().split()[3])
    assert record == {
        "version": 1,
        "step": 0,
        "kind": "mixed",
        "wall_ms": 9.0,
        "stages_ms": dict.fromkeys(STAGES, 1.5),
        "real": [100, 2, 3, 9],
        "padded": [128, 2, 4, 16],
        "block_lists": [2, 16],
        "output_rows": [4, 4],
        "running": 4,
        "joined": [0, 0, 0],
        "kv_blocks": [11, 64],
        "new_shape": True,
        "warmup": False,
        "sync": False,
        "overlapped": False,
        "rank": 0,
        "world_size": 2,
        "limits": LIMITS,
    }


def test_sync_mode_alone_logs_to_fastdeploys_path_and_charges_the_wait_to_the_stage(spend):
    run(make(HPU_PROFILE_LOG="", HPU_PERF_BREAKDOWN_SYNC_MODE="1", wait=lambda: spend(2))).close()
    [record] = read_records(Path("log/hpu_model_runner_profile.log"))
    assert record["sync"]
    assert record["stages_ms"] == dict.fromkeys(STAGES, 2)


def test_without_sync_mode_nothing_waits():
    run(make(wait=pytest.fail)).close()


def test_warmup_is_only_in_the_records_and_an_unended_step_in_neither():
    profiler = run(make(), steps=3, warmup=True)
    with pytest.raises(KeyError), profiler.begin_step().stage("_prepare_inputs"):
        raise KeyError
    run(profiler, steps=2).close()
    steps = [(record["warmup"], record["step"]) for record in read_records(LOG)]
    assert steps == [(True, 0), (True, 1), (True, 2), (False, 0), (False, 1)]
    assert len(LOG.read_text().splitlines()) == 14


def test_overlapping_steps_each_keep_their_own_time_and_counts(spend):
    totals = {"host_syncs": 0}
    profiler = make(counters=lambda: totals)
    first = profiler.begin_step()
    with first.stage("Model"):
        spend(1)
    spend(100)
    second = profiler.begin_step()
    with second.stage("_prepare_inputs"):
        spend(2)
        with first.stage("PostProcessing"):
            spend(4)
            totals["host_syncs"] += 1
        first.end(facts)
        spend(8)
    spend(16)
    with second.stage("_prepare_inputs"):
        spend(32)
    second.end(facts)
    profiler.close()
    a, b = read_records(LOG)
    assert (a["stages_ms"]["Model"], a["stages_ms"]["PostProcessing"], a["wall_ms"]) == (1, 4, 5)
    assert (b["stages_ms"]["_prepare_inputs"], b["wall_ms"]) == (42, 58)
    assert (a["device"], b["device"]) == ({"PostProcessing": {"host_syncs": 1}}, {})
    assert a["overlapped"] and b["overlapped"]


def test_the_hosts_logging_and_the_profile_do_not_meet(caplog):
    with caplog.at_level(logging.DEBUG):
        profiler = run(make())
        logging.getLogger().info("the host's own")
        profiler.close()
    assert caplog.messages == ["the host's own"]
    assert len(LOG.read_text().splitlines()) == 7


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"HPU_PERF_BREAKDOWN_SYNC_MODE": "yes"}, "HPU_PERF_BREAKDOWN_SYNC_MODE must be 0 or 1"),
        ({"HPU_PROFILE_MAX_MB": "0"}, "HPU_PROFILE_MAX_MB must be a whole number of at least 1"),
        ({"HABANA_PROFILE": "1", "PROFILE_START": "-1"}, "PROFILE_START .* got '-1'"),
        ({"HABANA_PROFILE": "1", "PROFILE_START": "9"}, r"PROFILE_END \(4\) must be greater"),
        ({"HPU_PROFILE_LOG": "."}, "HPU_PROFILE_LOG.*directory"),
        ({"HPU_PROFILE_LOG": f"{__file__}/a.log"}, "HPU_PROFILE_LOG"),
    ],
)
def test_bad_variables(variables, message):
    with pytest.raises(ConfigError, match=message):
        make(**variables)


def test_each_rank_rotates_its_own_files_and_reports_read_them_in_order(tmp_path):
    run(make(rank=1), steps=2).close()
    run(make(HPU_PROFILE_MAX_MB="1", HPU_PROFILE_KEEP="2"), steps=7500).close()
    parts = [f"a.log{kind}{age}" for kind in ("", ".jsonl") for age in ("", ".1", ".2")]
    assert {path.name for path in tmp_path.iterdir()} == {
        *parts,
        "a.rank1.log",
        "a.rank1.log.jsonl",
    }
    assert max(path.stat().st_size for path in tmp_path.iterdir()) <= 1_000_000
    kept = sum(len(Path(part).read_text().splitlines()) for part in parts[3:])
    assert min(Path(part).stat().st_size for part in parts if part[-1] in "12") > 900_000
    assert read_records(LOG)[-1]["step"] == 7499
    for paths in ([LOG], sorted(parts)):
        report = profiling.report(*paths)
        assert (report["steps"], report["lost_steps"], report["skipped_lines"]) == (kept, 0, 0)
    assert profiling.report("a.rank1.log")["processes"][0]["rank"] == 1


def test_a_stalled_disk_blocks_no_step(monkeypatch, caplog):
    stalled, freed, append = threading.Event(), threading.Event(), RotatingFile.append

    def stall(file, lines):
        stalled.set()
        freed.wait()
        append(file, lines)

    monkeypatch.setattr(RotatingFile, "append", stall)
    monkeypatch.setattr(writer, "MAX_WAITING", 10)
    profiler = run(make())
    assert stalled.wait(30)
    run(profiler, steps=50)
    freed.set()
    profiler.close()
    assert len(read_records(LOG)) == 11
    assert "lacks 40 steps" in caplog.text


def test_a_full_disk_costs_only_the_lines_that_met_it():
    child = in_child("""
        import resource
        writer.FLUSH_SECONDS = 600
        unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
        profiler = make()
        resource.setrlimit(resource.RLIMIT_FSIZE, (1200, unlimited[1]))  # within the third record
        run(profiler, steps=5)._writer._drain()
        run(profiler, steps=5)._writer._drain()
        resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
        run(profiler, steps=4)
    """)
    assert child.returncode == 0
    assert child.stderr.count("Profile lines are being lost") == 2  # once for each file
    report = profiling.report("a.log.jsonl")
    assert (report["steps"], report["skipped_lines"], report["lost_steps"]) == (6, 1, 8)


def test_a_new_run_starts_on_a_new_line_after_a_cut_one():
    Path("a.log.jsonl").write_text('{"version":1,"st')
    run(make(), steps=2).close()
    report = profiling.report(LOG)
    assert (report["steps"], report["skipped_lines"]) == (2, 1)


def test_lines_reach_the_file_however_the_process_ends():
    child = in_child("""
        import multiprocessing
        def serve(rank):
            global kept
            kept = run(make(rank=rank), steps=3)
        def be_killed():
            serve(2)
            while Path("a.rank2.log").read_text().count("\\n") < 21:
                time.sleep(0.01)
            os.kill(os.getpid(), 9)
        for work in (lambda: serve(1), be_killed):
            worker = multiprocessing.get_context("fork").Process(target=work)
            worker.start()
            worker.join()
        serve(0)
        logging.shutdown()
        run(kept)
        assert "paddle" not in sys.modules
    """)
    assert (child.returncode, child.stderr) == (0, "")
    logs = ("a.log", "a.rank1.log", "a.rank2.log")
    assert [len(Path(log).read_text().splitlines()) for log in logs] == [28, 21, 21]
    assert [len(read_records(Path(log))) for log in logs] == [4, 3, 3]


def test_a_pipe_gets_the_text_alone(tmp_path):
    os.mkfifo(LOG)
    with os.fdopen(os.open(LOG, os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        run(make(rank=1), steps=2).close()
        assert len(pipe.readlines()) == 14
    assert [path.name for path in tmp_path.iterdir()] == [LOG.name]
