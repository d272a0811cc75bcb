"""What profiling costs, and how long a report on a million steps takes.

python -m benchmarks.profiling off      # the timer's calls while profiling is off
python -m benchmarks.profiling log      # the log and sync mode, in a real single-sequence decode
python -m benchmarks.profiling report   # writes about 3 GB to a temporary folder
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import timeit
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

from hpu_runner import ModelRunner, Request, RunnerConfig, SamplingParams, profiling
from hpu_runner.profiling.facts import STAGES, StepFacts
from hpu_runner.profiling.record import Run, TimedStep, json_line, text_lines
from hpu_runner.profiling.step_profiler import StepProfiler
from hpu_runner.profiling.writer import FLUSH_SECONDS

LIMITS = {
    "max_model_len": 1024,
    "max_num_seqs": 32,
    "max_num_batched_tokens": 512,
    "block_size": 16,
}
DECODE_STEPS = 300


def off(_):
    profiler = StepProfiler.from_env(limits=LIMITS, environ={})

    def step():
        timer = profiler.begin_step()
        for name in STAGES:
            with timer.stage(name):
                pass
        timer.end(partial(print))

    return {"us_per_step": statistics.median(timeit.repeat(step, number=20_000, repeat=9)) * 50}


class Stopwatch:
    """Adds up the time inside the profiler's calls, in a step that has evicted them from the
    CPU's caches. Two whole runs differ by more than the cost that this is to measure."""

    def __init__(self):
        self.seconds = 0.0
        self._begin_step = StepProfiler.begin_step

    def timed(self, call, *arguments):
        began = time.perf_counter()
        result = call(*arguments)
        self.seconds += time.perf_counter() - began
        return result

    def begin_step(self, profiler, warmup=False):
        self._timer = self.timed(self._begin_step, profiler, warmup)
        return self

    def stage(self, name):
        self._stage = self.timed(self._timer.stage, name)
        return self

    def __enter__(self):
        self.timed(self._stage.__enter__)

    def __exit__(self, *error):
        self.timed(self._stage.__exit__, *error)

    def end(self, make_facts):
        self.timed(self._timer.end, make_facts)


@contextmanager
def decoding(model, **variables):
    with mock.patch.dict(os.environ, variables):
        runner = ModelRunner.from_config(RunnerConfig(model=model, backend="cpu", **LIMITS))
    params = SamplingParams(max_tokens=2 * DECODE_STEPS, ignore_eos=True)
    runner.execute_model([Request("a", list(range(100, 132)), params, list(range(64)))])
    yield runner
    runner.close()


def writer_seconds():
    writers = [thread for thread in threading.enumerate() if thread.name == "profile-writer"]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(t.ident)) for t in writers)


def profiler_cost(model, **variables):
    """The median step, the median time in the profiler's calls, and the writer's mean, in us."""
    watch, steps, calls = Stopwatch(), [], []
    with (
        decoding(model, **variables) as runner,
        mock.patch.object(StepProfiler, "begin_step", lambda *given: watch.begin_step(*given)),
    ):
        before = writer_seconds()
        for _ in range(DECODE_STEPS):
            watch.seconds = 0
            steps.append(timeit.timeit(runner.execute_model, number=1))
            calls.append(watch.seconds)
        time.sleep(FLUSH_SECONDS)
        writer = (writer_seconds() - before) / DECODE_STEPS
    return [1e6 * value for value in (statistics.median(steps), statistics.median(calls), writer)]


def log(options):
    with tempfile.TemporaryDirectory() as folder:
        _, without, _ = profiler_cost(options.model)
        step, calls, writer = profiler_cost(options.model, HPU_PROFILE_LOG=f"{folder}/a.log")
        synced = {"HPU_PROFILE_LOG": f"{folder}/b.log", "HPU_PERF_BREAKDOWN_SYNC_MODE": "1"}
        with decoding(options.model, **synced) as runner:
            seconds = timeit.timeit(runner.execute_model, number=DECODE_STEPS)
        in_stages = profiling.report(f"{folder}/b.log")["kinds"]["decode"]["total_ms"]
    return {
        "step_us": step,
        "off_calls_us": without,
        "log_calls_us": calls,
        "writer_thread_us": writer,
        "log_share_of_step": (calls - without + writer) / step,
        "sync_stages_share_of_step": in_stages / (1000 * seconds),
    }


def made_up_steps(count):
    rng = random.Random(0)
    for number in range(count):
        prompt, rows = rng.randint(1, 480) * (rng.random() < 0.1), rng.randint(1, 32)
        real = (prompt, -(-prompt // 16), rows, rows * rng.randint(1, 64))
        padded = tuple(size and 1 << (size - 1).bit_length() for size in real)
        lists = (padded[1], real[1], padded[3], padded[2])
        kind = "mixed" if prompt else "decode"
        facts = StepFacts(kind, real, padded, rows, 32, lists, rows, real[3], 2048, False)
        stage_ns = {name: int(rng.lognormvariate(12, 0.3)) for name in STAGES}
        stage_ns["Model"] *= 40 + padded[0]
        began, wall_ns = 1.79e9 + number / 50, sum(stage_ns.values())
        yield TimedStep(number, False, began, wall_ns, False, stage_ns, facts, None, None)


def as_fastdeploy(text):
    """With its longer prefix and numbers, and its four more lines."""
    lines = text.replace(", BT", "379516601562, BT").splitlines()
    head = f"{lines[0][:39]}hpu_model_runner.py[line:1555]"
    *early, last = (f"{head} {line.partition('] ')[2]}" for line in lines)
    inner = [
        f"{head} post_process_hpu::{name} execution time(ms): 0.01049041748046875"
        for name in ("update_inputs_v3", "save_output")
    ]
    renamed = [last.replace("PostProcessing", name) for name in ("PostProcessHpu", "StepPaddle")]
    return "\n".join([*early, *inner, renamed[0], last, renamed[1], ""])


def write_logs(folder, count):
    run = Run(pid=4242, rank=0, world_size=1, sync=True, limits=LIMITS)
    with (
        (folder / "ours.log").open("w") as text,
        (folder / "ours.log.jsonl").open("wb") as records,
        (folder / "fastdeploy.log").open("w") as theirs,
    ):
        for step in made_up_steps(count):
            records.write(json_line(step, run))
            text.write(lines := text_lines(step, run))
            theirs.write(as_fastdeploy(lines))


def time_report(path, count):
    command = [sys.executable, "-m", "hpu_runner", "profile", "report", path, "--json"]
    began = time.perf_counter()
    child = subprocess.Popen([*command, "--html", f"{path}.html"], stdout=subprocess.PIPE)
    assert json.load(child.stdout)["steps"] == count
    usage = os.wait4(child.pid, 0)[2]
    return {"seconds": time.perf_counter() - began, "peak_mb": usage.ru_maxrss * 1024 / 1e6}


def report(options):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_logs(folder, options.steps)
        logs = ("ours.log", "fastdeploy.log")
        return {log: time_report(folder / log, options.steps) for log in logs}


if __name__ == "__main__":
    parts = {"off": off, "log": log, "report": report}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=1_000_000)
    options = parser.parse_args()
    print(json.dumps(parts[options.part](options), indent=2))
