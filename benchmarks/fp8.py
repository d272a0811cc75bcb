"""What FP8 does to a trained model on the simulated card: perplexity, and KL divergence.

    python -m benchmarks.fp8

It calibrates on `cpu` with one text, and scores another, against bfloat16 on the same card.
"""

import json
import logging
import os
import subprocess
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

import click
import numpy as np
from tokenizers import Tokenizer

from benchmarks.text import paragraphs
from hpu_runner import ModelForwardBatch, ModelRunner, Request, RunnerConfig, SamplingParams
from hpu_runner.models.checkpoint import Checkpoint

WINDOW = 256
FORMS = {
    "FP8 weights": {"quantization": "fp8"},
    "FP8 weights and cache": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
    "FP8 cache": {"kv_cache_dtype": "fp8"},
}


def log_probabilities(model, windows, **settings):
    """Yields [WINDOW - 1, vocabulary] for each window, from the logits that get sampled."""
    limits = {"max_model_len": 2 * WINDOW, "max_num_batched_tokens": WINDOW, "num_blocks": 4}
    config = RunnerConfig(model=model, backend="sim", **limits, **settings)
    runner, logits = ModelRunner.from_config(config), {}
    backend, sample = runner.backend, runner.backend.sample

    def keep_and_sample(tensor, output):
        logits.update(zip(output.rows.tolist(), backend.to_host(tensor), strict=True))
        return sample(tensor, output)

    backend.sample = keep_and_sample
    for tokens in windows:
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        request = Request("window", tokens.tolist(), params, list(range(4)))
        batch = ModelForwardBatch(new_requests=[request], num_scheduled_tokens={"window": WINDOW})
        runner.execute_model(batch)
        rows = np.stack([logits[at] for at in range(WINDOW - 1)])
        rows -= rows.max(axis=1, keepdims=True)
        yield rows - np.log(np.exp(rows).sum(axis=1, keepdims=True))


def calibrate(model, folder):
    """On the passages that `verify` uses, which are no part of the text that is scored."""
    passages = files("hpu_runner.verify").joinpath("passages.txt").read_text("utf-8").split("\n\n")
    requests, scales = Path(folder, "requests.jsonl"), Path(folder, "scales.json")
    requests.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in passages))
    flags = ["--model", model, "--backend", "cpu", "--max-tokens", "1"]
    command = ["calibrate", *flags, "--input", requests, "--save", scales]
    subprocess.run([sys.executable, "-m", "hpu_runner", *command], check=True)
    return scales


@click.command(help=__doc__)
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--windows", "count", default=16, type=click.IntRange(2, 80))
@click.option("--form", "forms", multiple=True, type=click.Choice(FORMS), default=list(FORMS))
def main(model, count, forms):
    os.environ["HPU_WARMUP_BUCKET"] = "0"
    logging.getLogger("hpu_runner").setLevel(logging.ERROR)  # or it names each shape
    tokenizer = Tokenizer.from_file(str(Checkpoint.open(model).folder / "tokenizer.json"))
    ids = tokenizer.encode("\n\n".join(paragraphs(10 * count))).ids
    windows = np.reshape(ids[: count * WINDOW], (count, WINDOW))
    losses, divergences = [], []  # by window and form
    with tempfile.TemporaryDirectory() as folder:
        scales = calibrate(model, folder)
        runs = [log_probabilities(model, windows)]
        runs += [log_probabilities(model, windows, calibration=scales, **FORMS[f]) for f in forms]
        for tokens, wide, *narrow in zip(windows, *runs, strict=True):
            picked = np.arange(WINDOW - 1), tokens[1:]
            losses.append([-rows[picked].mean() for rows in (wide, *narrow)])
            divergences.append([(np.exp(wide) * (wide - rows)).sum(1).mean() for rows in narrow])

    wide, *narrow = np.transpose(losses)
    print("| | Perplexity | Change, and its standard error | KL divergence |\n|---|---|---|---|")
    print(f"| bfloat16 | {np.exp(wide.mean()):.2f} | | |")
    for form, loss, divergence in zip(forms, narrow, np.mean(divergences, axis=0), strict=True):
        change, error = np.expm1((loss - wide).mean()), (loss - wide).std(ddof=1) / count**0.5
        cells = f"{np.exp(loss.mean()):.2f} | {change:+.1%} ± {error:.1%} | {divergence:.4f}"
        print(f"| {form} | {cells} |")


if __name__ == "__main__":
    main()
