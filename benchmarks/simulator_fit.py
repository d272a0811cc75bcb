"""The simulator's calculated decode speed, against speeds that others measured on a Gaudi 2.

    python -m benchmarks.simulator_fit

The share of the memory's bandwidth is fitted to the first model, and the others show the error.
The measurements are the thresholds in huggingface/optimum-habana at 26acc10f, in
tests/baselines/fixture/tests/test_text_generation_example.json: bfloat16, short prompts, PyTorch.
That runs a step as one graph, so the card's work is taken here without the cost of launches.
"""

from __future__ import annotations

import json
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

from hpu_runner import Request, RunnerConfig, SamplingParams
from hpu_runner.model_runner.dry import dry_runner
from hpu_runner.ops.sim.figures import GAUDI2

CONTEXT = 64  # tokens in a row, halfway through an answer of about 100
SIZES = (
    *("num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "vocab_size"),
)


class Measurement(NamedTuple):
    model: str
    rows: int
    tokens_per_second: float
    sizes: tuple[int, ...]  # each model is priced as a Llama of its sizes, with heads of 128


MEASUREMENTS = (
    Measurement("Llama-3-8B", 1, 129, (32, 4096, 14336, 32, 8, 128256)),
    Measurement("Llama-2-7B", 1, 141, (32, 4096, 11008, 32, 32, 32000)),
    Measurement("Gemma-2-27B", 1, 36.6, (46, 4608, 36864, 32, 16, 256000)),
    Measurement("Qwen2.5-7B", 4, 490, (28, 3584, 18944, 28, 4, 152064)),
    Measurement("Qwen2-7B", 256, 8871, (28, 3584, 18944, 28, 4, 152064)),
)


def calculated_speed(measurement: Measurement, memory_share: float) -> float:
    changed = {"memory_share": memory_share, "launch_seconds": 0}
    figures = GAUDI2 | {name: GAUDI2[name]._replace(central=x) for name, x in changed.items()}
    model = dict(zip(SIZES, measurement.sizes, strict=True))
    model |= {"model_type": "llama", "head_dim": 128, "max_position_embeddings": 128}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(model))
        runner = dry_runner(RunnerConfig(model=folder, max_num_seqs=measurement.rows), figures)
    params = SamplingParams(ignore_eos=True)
    decoding = {"output_token_ids": [0], "num_computed_tokens": CONTEXT}
    rows = range(measurement.rows)
    runner.execute_model([Request(str(i), [0] * CONTEXT, params, [i], **decoding) for i in rows])
    before = runner.card.times()
    runner.execute_model()
    seconds = float((runner.card.times() - before).card[0])
    runner.close()
    return measurement.rows / seconds


def main() -> None:
    os.environ["HPU_WARMUP_BUCKET"] = "0"
    first, assumed = MEASUREMENTS[0], GAUDI2["memory_share"].central
    # With one row the time is all traffic, so the speed is in proportion to the share.
    fitted = assumed * first.tokens_per_second / calculated_speed(first, assumed)
    print(f"memory_share: fitted {fitted:.3f}, and the simulator has {assumed}\n")
    print("| Model | Rows | Published tokens/s | Calculated | Error |\n|---|---|---|---|---|")
    for each in MEASUREMENTS:
        speed, published = calculated_speed(each, fitted), each.tokens_per_second
        error = "fitted" if each is first else f"{speed / published - 1:+.1%}"
        print(f"| {each.model} | {each.rows} | {published:,} | {speed:,.1f} | {error} |")


if __name__ == "__main__":
    main()
