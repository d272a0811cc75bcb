"""Mean KL divergence from float32 on real text: ours, and llama.cpp's on the same tokens.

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
PEERS = {"int8": ["Q8_0"], "int4": ["Q4_0", "Q4_K_M"]}  # what each of ours is held against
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


def llama_cpp_divergences(programs, models, kinds, text, count):
    """Returns each kind's divergence from the f16 model, and the windows of tokens that it read."""
    with tempfile.TemporaryDirectory() as folder:
        source, base = Path(folder, "text"), Path(folder, "base")
        source.write_text(text, encoding="utf-8")

        def run(file, *options):
            command = [programs / "llama-perplexity", "-m", models / file, "-f", source, *options]
            command += ["-c", WINDOW, "-b", WINDOW, "--chunks", count, "--kl-divergence-base", base]
            return subprocess.run([*map(str, command)], capture_output=True, text=True, check=True)

        run("f16.gguf", "-ctk", "f32", "-ctv", "f32", "-fa", "off")
        reports = {kind: run(f"{kind.lower()}.gguf", "--kl-divergence").stdout for kind in kinds}
        tokens = np.fromfile(base, np.int32, count * WINDOW, offset=20)  # past its header
    mean = re.compile(r"Mean +KLD: +(\S+)")
    means = {kind: float(mean.search(report)[1]) for kind, report in reports.items()}
    return means, tokens.reshape(count, WINDOW)


@click.command(help=__doc__)
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--llama-cpp", type=_PATH, help="The folder of llama-perplexity.")
@click.option("--peer-models", type=_PATH, help="Holds f16, q8_0, q4_0 and q4_k_m.gguf.")
@click.option("--windows", "count", default=12, type=click.IntRange(1, 40))
def main(model, llama_cpp, peer_models, count):
    text, peers = "\n\n".join(paragraphs(20 * count)), {}
    if llama_cpp and peer_models:
        kinds = [kind for kinds in PEERS.values() for kind in kinds]
        peers, windows = llama_cpp_divergences(llama_cpp, peer_models, kinds, text, count)
        for kind, mean in peers.items():
            size = (peer_models / f"{kind.lower()}.gguf").stat().st_size
            print(f"llama.cpp {kind}: {mean:.5f}, in {size / 2**20:.0f} MiB")
    else:
        tokenizer = Tokenizer.from_file(str(Checkpoint.open(model).folder / "tokenizer.json"))
        windows = np.reshape(tokenizer.encode(text).ids[: count * WINDOW], (count, WINDOW))

    forms = {
        "float32": {"dtype": "float32"},
        "bfloat16": {"dtype": "bfloat16"},
        "int8 KV cache": {"dtype": "bfloat16", "kv_cache_dtype": "int8"},
        "int8": {"dtype": "bfloat16", "quantization": "int8"},
        "int4": {"dtype": "bfloat16", "quantization": "int4"},
    }
    runs = (log_probabilities(model, windows, **settings) for settings in forms.values())
    by_window = [
        [(np.exp(exact) * (exact - rows)).sum(axis=1).mean() for rows in others]
        for exact, *others in zip(*runs, strict=True)
    ]
    for name, mean in zip(list(forms)[1:], np.mean(by_window, axis=0), strict=True):
        kinds = [kind for kind in PEERS.get(name, []) if kind in peers]
        ratios = (f"{mean / peers[kind]:.2f} times {kind}'s" for kind in kinds)
        print(f"{name}: {mean:.5f}", *ratios, sep=", ")


if __name__ == "__main__":
    main()
