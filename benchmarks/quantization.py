"""Mean KL divergence from float32 on real text: ours, and llama.cpp's Q8_0 on the same tokens.

python -m benchmarks.quantization --llama-cpp BIN --peer-models DIR
"""

import re
import subprocess
import tempfile
from pathlib import Path

import click
import numpy as np
from tokenizers import Tokenizer

from benchmarks.text import paragraphs
from hpu_runner import ModelForwardBatch, ModelRunner, Request, RunnerConfig, SamplingParams
from hpu_runner.models.checkpoint import Checkpoint

WINDOW = 512
SCORED = range(WINDOW // 2, WINDOW - 1)  # the positions that llama-perplexity scores
_PATH = click.Path(exists=True, path_type=Path)


def log_probabilities(model, windows, **settings):
    """Yields [scored positions, vocabulary] for each window, from the logits that get sampled."""
    config = RunnerConfig(model=model, backend="cpu", num_blocks=WINDOW, **settings)
    runner, logits = ModelRunner.from_config(config), []
    backend, sample = runner.backend, runner.backend.sample

    def keep_and_sample(tensor, output):
        logits.append(backend.to_host(tensor)[np.isin(output.rows, SCORED)])
        return sample(tensor, output)

    backend.sample = keep_and_sample
    for tokens in windows:
        logits.clear()
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        request = Request("window", tokens.tolist(), params, list(range(WINDOW // 8)))
        scheduled = {"window": WINDOW}
        runner.execute_model(
            ModelForwardBatch(new_requests=[request], num_scheduled_tokens=scheduled)
        )
        rows = np.concatenate(logits, dtype=np.float64)
        rows -= rows.max(axis=1, keepdims=True)
        yield rows - np.log(np.exp(rows).sum(axis=1, keepdims=True))


def llama_cpp_divergence(programs, models, text, count):
    """Returns Q8_0's divergence from its own f16 model, and the windows of tokens that it read."""
    with tempfile.TemporaryDirectory() as folder:
        source, base = Path(folder, "text"), Path(folder, "base")
        source.write_text(text, encoding="utf-8")

        def run(file, *options):
            command = [programs / "llama-perplexity", "-m", models / file, "-f", source, *options]
            command += ["-c", WINDOW, "-b", WINDOW, "--chunks", count, "--kl-divergence-base", base]
            return subprocess.run([*map(str, command)], capture_output=True, text=True, check=True)

        run("f16.gguf", "-ctk", "f32", "-ctv", "f32", "-fa", "off")
        report = run("q8_0.gguf", "--kl-divergence").stdout
        tokens = np.fromfile(base, np.int32, count * WINDOW, offset=20)  # past its header
    return float(re.search(r"Mean +KLD: +(\S+)", report)[1]), tokens.reshape(count, WINDOW)


@click.command(help=__doc__)
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--llama-cpp", type=_PATH, help="The folder of llama-perplexity.")
@click.option("--peer-models", type=_PATH, help="Holds f16.gguf and q8_0.gguf.")
@click.option("--windows", "count", default=12, type=click.IntRange(1, 40))
def main(model, llama_cpp, peer_models, count):
    text, peer = "\n\n".join(paragraphs(20 * count)), None
    if llama_cpp and peer_models:
        peer, windows = llama_cpp_divergence(llama_cpp, peer_models, text, count)
        print(f"llama.cpp Q8_0: {peer:.5f}")
    else:
        tokenizer = Tokenizer.from_file(str(Checkpoint.open(model).folder / "tokenizer.json"))
        windows = np.reshape(tokenizer.encode(text).ids[: count * WINDOW], (count, WINDOW))

    forms = {
        "float32": {"dtype": "float32"},
        "bfloat16": {"dtype": "bfloat16"},
        "int8": {"dtype": "bfloat16", "quantization": "int8"},
    }
    runs = (log_probabilities(model, windows, **settings) for settings in forms.values())
    by_window = [
        [(np.exp(exact) * (exact - rows)).sum(axis=1).mean() for rows in others]
        for exact, *others in zip(*runs, strict=True)
    ]
    for name, mean in zip(list(forms)[1:], np.mean(by_window, axis=0), strict=True):
        print(f"{name}: {mean:.5f}" + (f", {mean / peer:.2f} times Q8_0's" if peer else ""))


if __name__ == "__main__":
    main()
