"""A decode step of 16 requests that share four adapters of rank 16, against one without any.

python -m benchmarks.lora [--model M] [--quantization int8]    measured on cpu
python -m benchmarks.lora --card --model M                     calculated for a Gaudi 2
"""

import statistics
import tempfile
import time
from pathlib import Path

import click
import numpy as np
from safetensors.numpy import save_file

from hpu_runner import ModelForwardBatch, ModelRunner, Request, RunnerConfig, SamplingParams
from hpu_runner.model_runner.adapters import BLANK
from hpu_runner.model_runner.dry import dry_runner
from hpu_runner.models.checkpoint import Checkpoint
from hpu_runner.ops.groups import Ranks

BATCH, ADAPTERS, RANK, CONTEXT, LENGTH = 16, 4, 16, 128, 256


def write_adapter(model, folder):
    """Random factors on every projection."""
    random, tensors = np.random.default_rng(0), {}
    for target in Checkpoint.open(model).lora_targets(Ranks()):
        for side, shape in (("A", (RANK, target.shape[1])), ("B", (target.shape[0], RANK))):
            values = random.standard_normal(shape, np.float32) / 50
            tensors[f"base_model.model.{target.module}.lora_{side}.weight"] = values
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(f'{{"peft_type": "LORA", "r": {RANK}}}')


def join(runner, group, loras):
    """Returns the batch that decodes these requests. Their context is left as zeros."""
    runner.backend.fill_blocks(blocks_of(runner, group * BATCH, BATCH), 0.0)
    requests = [
        Request(
            str(at),
            [at] * CONTEXT,
            SamplingParams(ignore_eos=True, lora=lora),
            blocks_of(runner, at),
            output_token_ids=[at],
            num_computed_tokens=CONTEXT,
        )
        for at, lora in enumerate(loras, group * BATCH)
    ]
    runner.execute_model(ModelForwardBatch(new_requests=requests))
    return ModelForwardBatch(num_scheduled_tokens={each.request_id: 1 for each in requests})


def blocks_of(runner, first, requests=1):
    each = LENGTH // runner.config.block_size
    return list(range(first * each, (first + requests) * each))


def compare(runner, loras, clock, steps):
    """The two kinds of step alternate, so that noise hits both alike."""
    batches, times = [join(runner, 0, [None] * BATCH), join(runner, 1, loras)], ([], [])
    for _ in range(steps):
        for batch, spent in zip(batches, times, strict=True):
            began = clock()
            runner.execute_model(batch)
            spent.append(clock() - began)
    base, adapted = (1000 * statistics.median(spent[1:]) for spent in times)
    return (
        f"{base:.2f} ms without adapters, {adapted:.2f} ms with: {base / adapted:.0%} of the speed"
    )


@click.command()
@click.option("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
@click.option("--quantization")
@click.option("--steps", default=12)
@click.option("--card", is_flag=True)
def main(steps, card, **settings):
    limits = {"max_loras": ADAPTERS, "max_num_seqs": 2 * BATCH, "max_model_len": LENGTH}
    config = RunnerConfig(backend="cpu", dtype="bfloat16", **settings, **limits)
    if card:  # its step is the same whatever the seats hold
        runner = dry_runner(config)
        clock = lambda: runner.backend.counters()["estimated_seconds"]  # noqa: E731
        print("calculated:", compare(runner, [BLANK] * BATCH, clock, 3))
        return
    runner = ModelRunner.from_config(config)
    with tempfile.TemporaryDirectory() as folder:
        write_adapter(config.model, Path(folder))
        for name in range(ADAPTERS):
            runner.load_lora(str(name), folder)
    print(compare(runner, [str(at % ADAPTERS) for at in range(BATCH)], time.perf_counter, steps))


if __name__ == "__main__":
    main()
