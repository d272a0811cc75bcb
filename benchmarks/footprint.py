"""Start-up time and memory of whole commands, beside `import paddle`, and how they grow.

python -m benchmarks.footprint
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.workloads import MAIN_WORKLOADS, WORKLOADS, random_prompt
from hpu_runner.models.checkpoint import Checkpoint
from hpu_runner.ops.groups import Ranks

MODEL, ROUNDS, MIB = "HuggingFaceTB/SmolLM2-135M-Instruct", 5, 2**20
COMMAND = [sys.executable, "-m", "hpu_runner"]
ON_CPU = ["--model", MODEL, "--backend", "cpu", "--json"]


def run(*command):
    """Seconds to the first line of output, seconds to the end, and peak MiB."""
    began = time.perf_counter()
    child = subprocess.Popen(
        [*map(str, command)], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    child.stdout.readline()
    first = time.perf_counter() - began
    child.stdout.read()
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    return first, time.perf_counter() - began, usage.ru_maxrss / 1024


def start_up():
    first_token = [*COMMAND, "generate", *ON_CPU, "--chat", "--prompt", "Hello", "--max-tokens", 1]
    commands = {
        "import paddle": [sys.executable, "-uc", "import paddle; print()"],
        "first token": first_token,
        "first token, int8": [*first_token, "--quantization", "int8"],
    }
    rounds = [{name: run(*command) for name, command in commands.items()} for _ in range(ROUNDS)]
    for name in commands:
        print(f"{name}: {statistics.median(each[name][0] for each in rounds):.2f} s")
    return rounds[0]["import paddle"][2]


def memory(paddle_mib):
    checkpoint = Checkpoint.open(MODEL)
    weights, cache = 2 * checkpoint.weight_count(Ranks()) / MIB, checkpoint.cache_layout(Ranks())
    token_mib = cache.block_bytes(1, "bfloat16") / MIB
    for name in MAIN_WORKLOADS:
        work = WORKLOADS[name]
        sizes = [
            "--batch",
            work.batch,
            "--prompt-len",
            work.prompt_len,
            "--new-tokens",
            work.new_tokens,
        ]
        peak = run(*COMMAND, "bench", *ON_CPU, *sizes, "--repeat", 1)[2]
        needed = paddle_mib + weights + token_mib * work.batch * (work.prompt_len + work.new_tokens)
        print(
            f"{name}: peak {peak:.0f} MiB, {peak / needed:.2f} times Paddle + weights + KV in use"
        )


def growth():
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "requests.jsonl")
        for count, length in ((32, 32), (320, 32), (1, 800), (1, 8000)):
            lines = (json.dumps({"prompt_token_ids": random_prompt(length)}) for _ in range(count))
            file.write_text("\n".join(lines))
            limits = ["--input", file, "--max-tokens", 16, "--ignore-eos"]
            _, seconds, peak = run(*COMMAND, "generate", *ON_CPU, *limits)
            print(f"{count} requests of {length} tokens: {seconds:.1f} s, peak {peak:.0f} MiB")


if __name__ == "__main__":
    memory(start_up())
    growth()
