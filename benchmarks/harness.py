"""Time lm-evaluation-harness on a local multiple-choice task, with our model and with its own.

python -m benchmarks.harness --peer PATH_OF_LM_EVAL_BESIDE_TORCH
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np

from benchmarks.text import paragraphs

_CHOICES = 4
_WORDS = 6  # in a choice


def write_task(folder: Path, count: int) -> None:
    """Which of four openings belongs to the paragraph that follows these three?"""
    texts = paragraphs(4 * (count + _CHOICES))
    openings = [" ".join(text.split()[:_WORDS]) for text in texts[3::4]]
    docs = [
        {"text": "\n".join(texts[4 * at : 4 * at + 3]), "choices": openings[at : at + _CHOICES]}
        for at in range(count)
    ]
    (folder / "docs.jsonl").write_text("\n".join(map(json.dumps, docs)))
    task = {
        "task": "next",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(folder / "docs.jsonl")},
        "test_split": "train",
        "output_type": "multiple_choice",
        "doc_to_text": "{{text}}",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "next.yaml").write_text(json.dumps(task))


def evaluate(folder: Path, program: Path, *flags: str) -> tuple[float, np.ndarray]:
    """The whole command's seconds, and [questions, choices] log-probabilities."""
    with tempfile.TemporaryDirectory() as out:
        command = [program, *flags, "--device", "cpu", "--include_path", folder, "--tasks", "next"]
        began = time.perf_counter()
        subprocess.run([*command, "-s", "-o", out], check=True, capture_output=True)
        seconds = time.perf_counter() - began
        [samples] = Path(out).rglob("samples_*.jsonl")
        rows = map(json.loads, samples.read_text(encoding="utf-8").splitlines())
        return seconds, np.array([[float(x) for x, _ in row["filtered_resps"]] for row in rows])


@click.command(help=__doc__)
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--peer", type=click.Path(exists=True, path_type=Path), required=True)
@click.option("--questions", default=60)
@click.option("--dtype", multiple=True, default=["float32", "bfloat16"])
@click.option("--batch-size", multiple=True, default=["1", "8"], help="The peer's, each tried.")
def main(model, peer, questions, dtype, batch_size):
    with tempfile.TemporaryDirectory() as name:
        folder, program = Path(name), Path(sys.executable).with_name("lm_eval")
        write_task(folder, questions)
        for kind in dtype:
            ours = ("--model", "hpu-runner", "--model_args", f"model={model},dtype={kind}")
            seconds, scores = evaluate(folder, program, *ours)
            print(f"{kind}: ours {seconds:.1f} s, accuracy {(scores.argmax(1) == 0).mean():.3f}")
            theirs = ("--model", "hf", "--model_args", f"pretrained={model},dtype={kind}")
            for size in batch_size:
                its_seconds, its = evaluate(folder, peer, *theirs, "--batch_size", size)
                print(
                    f"  transformers, batch {size}: {its_seconds:.1f} s, "
                    f"{its_seconds / seconds:.2f} times ours, "
                    f"accuracy {(its.argmax(1) == 0).mean():.3f}, "
                    f"largest difference {abs(its - scores).max():.2g}"
                )


if __name__ == "__main__":
    main()
