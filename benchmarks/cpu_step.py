"""What a decode step on `cpu` spends on sampling and in Python, and how it takes a busy neighbour.

python -m benchmarks.cpu_step
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import click
import ml_dtypes  # noqa: F401 - teaches NumPy bfloat16
import numpy as np
from safetensors.numpy import load_file, save_file

from benchmarks.workloads import QUANTIZATIONS, WORKLOADS, random_prompt
from hpu_runner import ModelForwardBatch, ModelRunner, Request, RunnerConfig, SamplingParams
from hpu_runner.models.checkpoint import Checkpoint
from hpu_runner.ops.cpu import _native

VOCABULARY = 151_936  # Qwen's
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.2}
SAMPLINGS = {
    "top-p, top-k and penalties": {"temperature": 0.8, "top_p": 0.9, "top_k": 50, **PENALTIES},
    "top-p and penalties": {"temperature": 0.8, "top_p": 0.9, **PENALTIES},
}
BLOCKS = 17  # for each request
native_seconds = 0.0


def clocked(native):
    def call(*args):
        global native_seconds
        began = time.perf_counter()
        native(*args)
        native_seconds += time.perf_counter() - began

    return call


def load(model, width, **more):
    settings = {"backend": "cpu", "dtype": "bfloat16", "quantization": QUANTIZATIONS[width], **more}
    return ModelRunner.from_config(RunnerConfig(model=model, num_blocks=64 * BLOCKS, **settings))


def join(runner, workload, group=0, **sampling):
    """Prefills the workload's requests, and returns the batch that decodes them."""
    work, ids = WORKLOADS[workload], []
    params = SamplingParams(ignore_eos=True, max_tokens=work.new_tokens + 1, **sampling)
    for slot in range(group * work.batch, (group + 1) * work.batch):
        blocks = range(slot * BLOCKS, (slot + 1) * BLOCKS)
        request = Request(str(slot), random_prompt(work.prompt_len), params, list(blocks))
        scheduled = {request.request_id: work.prompt_len}
        runner.execute_model(
            ModelForwardBatch(new_requests=[request], num_scheduled_tokens=scheduled)
        )
        ids.append(request.request_id)
    return ModelForwardBatch(num_scheduled_tokens=dict.fromkeys(ids, 1))


def seconds(runner, batch):
    began = time.perf_counter()
    runner.execute_model(batch)
    return time.perf_counter() - began


def with_large_vocabulary(model, folder):
    """The model, with its tied embedding grown by rescaled copies of its own rows."""
    source = Checkpoint.open(model).folder
    weights, name = load_file(source / "model.safetensors"), "model.embed_tokens.weight"
    table = np.resize(weights[name], (VOCABULARY, weights[name].shape[1]))
    scales = np.random.default_rng(0).uniform(0.9, 1, (VOCABULARY, 1)).astype(table.dtype)
    save_file(weights | {name: table * scales}, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_bytes()) | {"vocab_size": VOCABULARY}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def sampling(model, width):
    with tempfile.TemporaryDirectory() as folder:
        runner = load(with_large_vocabulary(model, Path(folder)), width, max_num_seqs=48)
    groups = {"greedy": {}, **SAMPLINGS}
    batches = {name: join(runner, "batch", i, **groups[name]) for i, name in enumerate(groups)}
    times = defaultdict(list)
    for _ in range(WORKLOADS["batch"].new_tokens):
        for name, batch in batches.items():
            times[name].append(seconds(runner, batch))
    greedy_ms = np.median(times["greedy"]) * 1e3
    for name in SAMPLINGS:
        added = np.median(np.divide(times[name], times["greedy"])) - 1
        yield f"{name}: {added:+.1%} on a greedy step of 16 sequences, {greedy_ms:.1f} ms"


def python(model, width):
    runner = load(model, width)
    batch, steps = join(runner, "decode"), WORKLOADS["decode"].new_tokens
    native, launched = native_seconds, runner.device_seconds
    total = sum(seconds(runner, batch) for _ in range(steps))
    native, launched = native_seconds - native, runner.device_seconds - launched
    yield (
        f"Python: {(launched - native) / total:.1%} of a step of {total / steps * 1e3:.1f} ms "
        f"between kernels, and {1 - launched / total:.1%} before and after them"
    )


def neighbour(model, width):
    def rate(runner):
        batch = join(runner, "decode")
        return 1 / statistics.mean(
            seconds(runner, batch) for _ in range(WORKLOADS["decode"].new_tokens)
        )

    runner = load(model, width)
    alone, single = rate(runner), rate(load(model, width, threads=1))
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            shared = rate(runner)
        finally:
            busy.kill()
    yield f"{alone:.0f} tokens/s, {shared:.0f} beside a busy process, {single:.0f} on 1 thread"


MEASURES = {measure.__name__: measure for measure in (sampling, python, neighbour)}


@click.command(help=__doc__)
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--width", multiple=True, type=click.Choice(QUANTIZATIONS), default=[16, 8])
@click.option("--measure", multiple=True, type=click.Choice(MEASURES), default=list(MEASURES))
def main(model, width, measure):
    _native.Program.run, _native.sample = clocked(_native.Program.run), clocked(_native.sample)
    for bits in width:
        for name in measure:
            for line in MEASURES[name](model, bits):
                print(f"{bits}-bit, {line}", flush=True)


if __name__ == "__main__":
    main()
