"""`estimate` for Llama-3.1-8B in FP8, against what Intel measured on one Gaudi 2.

    python -m benchmarks.fp8_fit

The measurements are from Intel's "Model Performance Data" for Gaudi 2 inference, software 1.18,
under PyTorch with a graph for the whole step. No figure of the simulator is fitted to them.
"""

import json
import tempfile
from pathlib import Path

from benchmarks.card.setting import LLAMA_3_1_8B
from hpu_runner import RunnerConfig
from hpu_runner.estimate.run import estimate
from hpu_runner.ops.sim.figures import GAUDI2

FIRST_TOKEN_MS = {128: 8.17, 2048: 60.52}  # of one request, by its prompt's length
# Requests, and the tokens of each in and out -> new tokens a second, over the whole run.
THROUGHPUT = {
    (2429, 128, 128): 18201,
    (289, 128, 2048): 11138,
    (179, 2048, 128): 2028,
    (155, 2048, 2048): 5511,
}


def speed(folder, batch, prompt_len, new_tokens):
    limits = {"max_num_seqs": batch, "max_num_batched_tokens": max(batch, 2048)}
    limits["max_model_len"] = prompt_len + max(new_tokens, 128)
    config = RunnerConfig(model=folder, quantization="fp8", kv_cache_dtype="fp8", **limits)
    found = estimate(config, GAUDI2, batch=batch, prompt_len=prompt_len, new_tokens=new_tokens - 1)
    assert found.started.requests_at_once == batch
    return found.speed


def print_row(label, published, calculated):
    """`calculated` has the central case first."""
    digits = int(published < 100)
    central, low, high = (f"{x:,.{digits}f}" for x in (calculated[0], *sorted(calculated[1:])))
    error = calculated[0] / published - 1
    print(f"| {label} | {published:,} | {central} ({low}, {high}) | {error:+.0%} |")


def main():
    print("| Llama-3.1-8B in FP8 | Published | Calculated | Error |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_3_1_8B))
        for length, published in FIRST_TOKEN_MS.items():
            label = f"First token after {length:,}, ms"
            print_row(label, published, speed(folder, 1, length, 1).ttft_ms)
        for (batch, length, new), published in THROUGHPUT.items():
            label = f"{batch:,} requests, {length:,} in and {new:,} out, tokens/s"
            print_row(label, published, batch * new / speed(folder, batch, length, new).total_s)


if __name__ == "__main__":
    main()
