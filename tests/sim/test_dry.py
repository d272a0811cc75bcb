"""A dry card counts and prices what a computing card does, from config.json alone."""

import json
import shutil

import numpy as np
import psutil
import pytest

from hpu_runner import ModelRunner, Request, RunnerConfig, SamplingParams
from hpu_runner.model_runner.dry import DryRunner, dry_runner
from hpu_runner.ops.weightless import Weightless

LIMITS = {"block_size": 8, "num_blocks": 8, "max_model_len": 32, "max_num_seqs": 2}
SAMPLED = {"temperature": 1, "top_k": 3, "top_p": 0.9, "logprobs": 2, "repetition_penalty": 2}
LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}


def serve(runner):
    greedy = SamplingParams(max_tokens=4, ignore_eos=True, logprobs=1)
    drawn = SamplingParams(max_tokens=3, ignore_eos=True, **SAMPLED)
    start = runner.model_info.decoder_start_token_id
    prompt = [5] * 9 + ([] if start is None else [start])
    runner.execute_model([Request("a", prompt, greedy, [0, 1])])
    output = runner.execute_model([Request("b", prompt[4:], drawn, [2, 3])])
    while runner.not_need_stop():
        runner.execute_model()
    card = runner.backend.card
    return runner.stats(), card.compiled, card.workspace, output


@pytest.mark.parametrize("model", ["llama", "qwen3_moe", "gpt2", "t5"])
def test_dry_and_computed_steps_cost_the_same(checkpoint, tmp_path, monkeypatch, model):
    monkeypatch.setenv("HPU_WARMUP_BUCKET", "0")
    config = RunnerConfig(model=checkpoint(model), backend="sim", **LIMITS)
    stats, compiled, workspace, _ = serve(ModelRunner.from_config(config))
    shutil.copy(checkpoint(model) / "config.json", tmp_path)

    dry_stats, *dry, output = serve(dry_runner(config.replace(model=tmp_path)))

    assert dry == [compiled, workspace]
    assert dry_stats.pop("device") == pytest.approx(stats.pop("device"), rel=1e-9)
    assert dry_stats == stats
    assert output.sampled_token_ids == [[0], [0]]


def test_a_70b_on_four_cards_is_counted_and_never_touched(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    before = psutil.Process().memory_info().rss
    runner = DryRunner(RunnerConfig(model=tmp_path, tensor_parallel_size=4, num_blocks=4000))
    try:
        free = runner.backend.free_memory()
        runner.load_model()
        loaded = free - runner.backend.free_memory()
        runner.allocate_cache()
        runner.execute_model([Request("a", [1] * 9, SamplingParams(), [0])])
        device = runner.stats()["device"]
        assert psutil.Process().memory_info().rss - before < 200 << 20
    finally:
        runner.close()
    assert loaded == pytest.approx(70.55e9 * 2 / 4, rel=0.1)  # with room for a step
    assert runner.card.collectives == {"all_reduce": 2 * 80 + 1, "all_gather": 1}
    assert device["failed_launches"] == 0


def test_weightless_arrays_take_the_shapes_that_real_ones_do():
    def pack(x):
        by_head = x.reshape(-1, 2, 6)[:, [1, 0]].reshape(x.shape).astype("f2") * 2
        joined = np.pad(np.concatenate([by_head, by_head[:3]], axis=0).T, ((0, 1), (2, 0)))
        return np.stack([joined, joined], axis=-1).view(np.uint32)

    real, weightless = pack(np.ones((4, 6))), pack(Weightless((4, 6), "f8"))
    assert (weightless.shape, weightless.dtype) == (real.shape, real.dtype)
    with pytest.raises(TypeError, match="have no values"):
        np.asarray(Weightless((4096, 4096), "f4"))
