"""Each family's speed on `cpu` as a share of its ceiling, over the share that a Llama gets.

python -m benchmarks.families

The weights are random. A round is a prefill of 512 tokens and 24 decode steps of one sequence, and
the families take turns. A ratio is the median of those of each round.
"""

import dataclasses
import tempfile
import time
from pathlib import Path

import click
import numpy as np

from benchmarks.ceilings import measure_limits
from benchmarks.family_configs import FAMILIES
from benchmarks.random_checkpoint import write_random
from benchmarks.workloads import random_prompt
from hpu_runner import ModelForwardBatch, ModelRunner, Request, RunnerConfig, SamplingParams
from hpu_runner.models.config_only import ConfigOnlyCheckpoint
from hpu_runner.ops.groups import Ranks
from hpu_runner.ops.specs import ExpertsSpec, LatentAttentionSpec, Projection

PROMPT, STEPS = 512, 24
BLOCK_SIZE, BLOCKS = 16, 40
VALUE_BYTES = 2


def weights_in(spec, *, chosen_only):
    """The values in a spec's matrices. With `chosen_only`, those that one token meets."""
    if isinstance(spec, Projection):
        return spec.shape[0] * spec.shape[1]
    if isinstance(spec, ExpertsSpec):
        experts = spec.experts[: spec.top_k] if chosen_only else spec.experts
        return spec.router.size + sum(weights_in(x, chosen_only=False) for x in experts)
    parts = vars(spec).values() if dataclasses.is_dataclass(spec) else ()
    return sum(weights_in(part, chosen_only=chosen_only) for part in parts)


def least_seconds(folder, limits):
    """The ceiling: what the prefill, and a decode step, would take at this CPU's limits."""
    model = ConfigOnlyCheckpoint(folder).specs(Ranks(), 1)
    blocks = [model.block(index) for index in range(model.num_layers)]
    head = model.embedding().tokens.size
    met = sum(weights_in(block, chosen_only=True) for block in blocks)
    held = sum(weights_in(block, chosen_only=False) for block in blocks)

    def least(positions, weights_read):
        values, flops = weights_read + head, 2 * (len(positions) * met + head)
        for block, window in zip(blocks, model.windows(), strict=True):
            spec, seen = block.attention, np.minimum(positions + 1, window or np.inf)
            flops += 2 * seen.sum() * (spec.query.shape[0] + spec.output.shape[1])
            is_latent = isinstance(spec, LatentAttentionSpec)
            cached = spec.latent.shape[0] if is_latent else 2 * spec.key_value.key.shape[0]
            values += seen[0] * cached
        peak = max(limits["fp32"], limits["bf16"])
        return max(values * VALUE_BYTES / limits["bytes"], flops / peak)

    return np.array([least(np.arange(PROMPT), held), least(np.array([PROMPT + STEPS // 2]), met)])


def one_round(runner, clock):
    """The seconds of a prefill, and of the median decode step after it."""
    params = SamplingParams(ignore_eos=True, max_tokens=STEPS + 2)
    request = Request("r", random_prompt(PROMPT), params, list(range(BLOCKS)))
    prefill = ModelForwardBatch(new_requests=[request], num_scheduled_tokens={"r": PROMPT})
    seconds = []
    for batch in [prefill] + [ModelForwardBatch(num_scheduled_tokens={"r": 1})] * STEPS:
        began = clock()
        output = runner.execute_model(batch)
        seconds.append(clock() - began)
        assert not output.errors, output.errors
    runner.execute_model(ModelForwardBatch(finished_request_ids=["r"]))
    return seconds[0], np.median(seconds[1:])


def load(folder, threads):
    sizes = {"max_model_len": BLOCKS * BLOCK_SIZE, "max_num_batched_tokens": PROMPT}
    sizes |= {"block_size": BLOCK_SIZE, "num_blocks": BLOCKS, "max_num_seqs": 1}
    config = RunnerConfig(model=folder, backend="cpu", dtype="bfloat16", threads=threads, **sizes)
    return ModelRunner.from_config(config)


@click.command(help=__doc__)
@click.option("--family", multiple=True, type=click.Choice(FAMILIES), default=list(FAMILIES))
@click.option("--rounds", default=9, show_default=True)
@click.option("--cpu-time", is_flag=True, help="For a busy machine; only the ratios then hold.")
def main(family, rounds, cpu_time):
    runners, floors, sizes, limits = {}, {}, {}, None
    for name in dict.fromkeys(("llama", *family)):
        with tempfile.TemporaryDirectory() as scratch:
            folder = write_random(FAMILIES[name], Path(scratch))
            sizes[name] = (folder / "model.safetensors").stat().st_size
            runners[name] = load(folder, 1 if cpu_time else None)
            limits = limits or measure_limits(runners[name].backend.threads, sizes[name], False)
            floors[name] = least_seconds(folder, limits)

    clock = time.thread_time if cpu_time else time.perf_counter
    timed = [[one_round(runner, clock) for runner in runners.values()] for _ in range(rounds + 1)]
    seconds = np.array(timed[1:])  # [rounds, families, prefill and decode]
    shares = np.array(list(floors.values())) / seconds
    rates, ratios = np.median([PROMPT, 1] / seconds, 0), np.median(shares / shares[:, :1], 0)
    titles = (f"{phase}, tokens/s | Of the ceiling | Over Llama" for phase in ("Prefill", "Decode"))
    print(f"| Family | MB | {' | '.join(titles)} |")
    print("|---" * 8 + "|")
    for name, *columns in zip(runners, rates, np.median(shares, 0), ratios, strict=True):
        cells = (f"{r:.0f} | {s:.0%} | {x:.2f}" for r, s, x in zip(*columns, strict=True))
        print(f"| {name} | {sizes[name] / 1e6:.0f} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
