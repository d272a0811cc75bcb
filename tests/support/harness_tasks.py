"""A small task of each kind for lm-evaluation-harness, and a run of its own program on them."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

MAX_LENGTH = 160  # so that some contexts are cut, and long texts take several windows
KINDS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    },
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_target": "{{text}}",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "generation": {
        "output_type": "generate_until",
        "doc_to_target": "x",
        "generation_kwargs": {"until": ["e", "R"], "max_gen_toks": 12},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def write_tasks(folder):
    draw = random.Random(0)

    def words(count):
        return " ".join(draw.choices(["the", "cat", "in", "a", "café", "Rome", "sat"], k=count))

    docs = [{"text": words(n), "choices": [words(c) for c in (1, 2, 3)]} for n in (1, 9, 30, 99)]
    (folder / "docs.jsonl").write_text("\n".join(map(json.dumps, docs)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": str(folder / "docs.jsonl")}}
    for name, task in KINDS.items():
        common = {"task": name, "test_split": "train", "doc_to_text": "{{text}}"}
        (folder / f"{name}.yaml").write_text(json.dumps(common | data | task))


def responses(folder, model, arguments, *flags):
    """What the model answered to each request, by task."""
    write_tasks(folder)
    command = [Path(sys.executable).with_name("lm_eval"), "--model", model, "--device", "cpu"]
    command += ["--model_args", f"{arguments},max_length={MAX_LENGTH},dtype=float32", *flags]
    command += ["--include_path", folder, "--tasks", ",".join(KINDS)]
    command += ["--log_samples", "--output_path", folder / "out"]
    offline = {"HF_HOME": str(folder / "cache"), "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    done = subprocess.run(command, env=os.environ | offline, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = {}
    for name in KINDS:
        [samples] = (folder / "out").rglob(f"samples_{name}_*.jsonl")
        rows = map(json.loads, samples.read_text(encoding="utf-8").splitlines())
        found[name] = [response for row in rows for response in row["filtered_resps"]]
    return found
