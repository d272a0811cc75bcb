"""Decode at long contexts on `cpu`, with the KV cache in bfloat16 and in int8.

python -m benchmarks.long_context

One block of a prompt is computed, and copied into all the others. So set-up takes seconds, and each
sequence still reads blocks of its own.
"""

import statistics
import time
from contextlib import closing

import click

from benchmarks.workloads import QUANTIZATIONS, random_prompt
from hpu_runner import ModelForwardBatch, ModelRunner, Request, RunnerConfig, SamplingParams

BLOCK = 16
STEPS = 12


def join(runner, sequences, context, blocks_each):
    """Leaves each sequence with `context` positions in the cache, and a token to decode."""
    stem = random_prompt(BLOCK)
    first = Request("stem", stem, SamplingParams(max_tokens=1), [0])
    runner.execute_model(
        ModelForwardBatch(new_requests=[first], num_scheduled_tokens={"stem": BLOCK})
    )
    params = SamplingParams(ignore_eos=True, max_tokens=STEPS + 2)
    for i in range(sequences):
        blocks = list(range(1 + i * blocks_each, 1 + (i + 1) * blocks_each))
        prompt = random_prompt(context + 1)
        runner.execute_model(
            ModelForwardBatch(
                new_requests=[Request(str(i), prompt, params, blocks, num_computed_tokens=context)],
                block_copies=[(0, block) for block in blocks],
                num_scheduled_tokens={str(i): 1},
            )
        )
    return ModelForwardBatch(num_scheduled_tokens={str(i): 1 for i in range(sequences)})


def decode_rate(sequences, context, **settings):
    """Tokens a second, from the median step."""
    length = context + STEPS + 3
    blocks_each = -(-length // BLOCK)
    config = RunnerConfig(
        backend="cpu",
        dtype="bfloat16",
        block_size=BLOCK,
        num_blocks=1 + sequences * blocks_each,
        max_model_len=length,
        max_num_seqs=max(sequences, blocks_each),  # which also limits a step's copies
        **settings,
    )
    with closing(ModelRunner.from_config(config)) as runner:
        batch, seconds = join(runner, sequences, context, blocks_each), []
        for _ in range(STEPS):
            began = time.perf_counter()
            output = runner.execute_model(batch)
            seconds.append(time.perf_counter() - began)
            assert all(output.sampled_token_ids), output.errors
    return sequences / statistics.median(seconds)


@click.command(help=__doc__)
@click.option("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
@click.option("--width", multiple=True, type=click.Choice(QUANTIZATIONS), default=[16, 8])
@click.option("--sequences", default=8, type=click.IntRange(1))
@click.option("--context", default=4096, type=click.IntRange(1))
@click.option("--rounds", default=3, type=click.IntRange(1))
def main(model, width, sequences, context, rounds):
    for bits in width:
        settings = {"model": model, "quantization": QUANTIZATIONS[bits]}
        caches = ["auto", "int8"] * rounds
        rates = [decode_rate(sequences, context, kv_cache_dtype=c, **settings) for c in caches]
        # The first run is often slow, which would flatter int8, so each has its best.
        wide, narrow = max(rates[::2]), max(rates[1::2])
        print(
            f"{bits}-bit weights: {wide:.1f} tokens/s with a bfloat16 cache, "
            f"{narrow:.1f} with int8, {narrow / wide:.2f} times as fast",
            flush=True,
        )


if __name__ == "__main__":
    main()
