"""examples/own_engine.py, which docs/own-engine.md presents."""

import runpy
import sys
from pathlib import Path

from hpu_runner import Engine, ModelRunner, RunnerConfig, SamplingParams

EXAMPLE = Path(__file__).parents[1] / "examples" / "own_engine.py"


def test_it_is_short():
    assert len(EXAMPLE.read_text().splitlines()) < 50


def test_it_batches_chunks_and_reuses_blocks(checkpoint):
    limits = {"max_model_len": 40, "max_num_batched_tokens": 7, "block_size": 4, "num_blocks": 35}
    config = RunnerConfig(model=checkpoint("llama"), backend="cpu", **limits)
    prompts, params = [list(range(n, 2 * n)) for n in range(4, 30, 3)], SamplingParams(max_tokens=9)
    runner, answers = ModelRunner.from_config(config), [[] for _ in prompts]
    for index, token in runpy.run_path(EXAMPLE)["generate"](runner, prompts, params):
        answers[index].append(token)
    assert runner.stats()["mixed_steps"] > 0
    runner.close()
    with Engine(config) as engine:
        assert answers == [result.token_ids for result in engine.generate(prompts, params)]


def test_it_runs_as_a_script(checkpoint, monkeypatch, capsys):
    folder, texts = checkpoint("llama"), ["in the", "a thing"]
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), str(folder), *texts])
    runpy.run_path(EXAMPLE, run_name="__main__")
    printed = capsys.readouterr().out
    with Engine.from_pretrained(folder, max_model_len=256) as engine:
        results = engine.generate(texts, SamplingParams(max_tokens=24))
    assert printed == "".join(f"{result.text}\n" for result in results)
