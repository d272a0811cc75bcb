"""The host's work in a decode step: checking the batch, building and uploading inputs, and filing
the results. The model is left out, as it is from the host's cores when a card runs it.

python -m benchmarks.host_overhead
"""

import itertools
import logging
import statistics
import tempfile
import time
from functools import cache
from pathlib import Path

import numpy as np

from hpu_runner import ModelForwardBatch, ModelRunner, Request, RunnerConfig, SamplingParams
from hpu_runner.ops import install_simulator
from tests.support.checkpoints import write_checkpoint

CONTEXT, STEPS, HIDDEN = 4096, 100, 72
PATHS = [("cpu", 16), ("cpu", 128), ("sim", 128)]  # back end, block size
# (sequences, max_num_seqs, max_model_len)
CASES = [(n, n, 8192) for n in (1, 16, 64, 256, 1024)] + [(256, 4096, 8192), (256, 256, 131072)]


def runner_without_a_model(config):
    runner = ModelRunner(config)
    backend = runner.backend
    states = cache(lambda tokens: backend.from_host(np.ones((tokens, HIDDEN), np.float32)))
    backend.capture = lambda forward: lambda ids, meta: states(len(meta.positions))
    runner.load_model()
    runner.allocate_cache()
    return runner


def host_ms(runner, sequences):
    """The median over steps. Lengths differ, so some requests need a block in each step."""
    size, params = runner.config.block_size, SamplingParams(max_tokens=1000, ignore_eos=True)
    blocks = itertools.count()
    lengths = {str(i): CONTEXT + i % size for i in range(sequences)}
    requests = [
        Request(
            name,
            [7] * (length - 1),
            params,
            list(itertools.islice(blocks, -(-length // size))),
            output_token_ids=[7],
            num_computed_tokens=length - 1,
        )
        for name, length in lengths.items()
    ]
    runner.execute_model(requests)
    times = []
    for step in range(STEPS):
        batch = ModelForwardBatch(
            new_block_ids={
                name: [next(blocks)] for name, n in lengths.items() if (n + step) % size == 0
            },
            num_scheduled_tokens=dict.fromkeys(lengths, 1),
        )
        began = time.perf_counter() - runner.device_seconds
        runner.execute_model(batch)
        times.append(time.perf_counter() - runner.device_seconds - began)
    return 1000 * statistics.median(times)


def long_checkpoint(folder):
    config = write_checkpoint("llama", folder) / "config.json"
    config.write_text(config.read_text().replace('embeddings": 1024', 'embeddings": 131072'))
    return folder


def main():
    install_simulator()
    logging.getLogger("hpu_runner").setLevel(logging.ERROR)  # no warmup, so every shape is new
    print("| Sequences | `max_num_seqs` | `max_model_len` |", end="")
    print("".join(f" `{backend}`, blocks of {size} |" for backend, size in PATHS))
    print("|---" * (3 + len(PATHS)) + "|")
    with tempfile.TemporaryDirectory() as folder:
        model = long_checkpoint(Path(folder))
        for sequences, slots, length in CASES:
            limits = {"max_num_seqs": slots, "max_model_len": length}
            cells = []
            for backend, size in PATHS:
                config = RunnerConfig(
                    model=model,
                    backend=backend,
                    block_size=size,
                    num_blocks=sequences * ((CONTEXT + STEPS) // size + 2),
                    max_num_batched_tokens=1024,
                    **limits,
                )
                cells.append(f"{host_ms(runner_without_a_model(config), sequences):.2f}")
            print(f"| {sequences} | {slots} | {length} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
