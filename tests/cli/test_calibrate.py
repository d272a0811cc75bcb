"""`calibrate`, and the files that `calibration` takes."""

import json
import os

import numpy as np
import pytest

from hpu_runner import ConfigError, ModelRunner, RunnerConfig, SamplingParams
from hpu_runner.models.calibration import Calibration
from hpu_runner.models.checkpoint import Checkpoint
from hpu_runner.ops.groups import Ranks
from tests.support.driving import prompt_of
from tests.support.fp8 import calibrate, edited
from tests.support.on_card import (
    SMALL,
    assert_compiled_nothing,
    card_engine,
    disagreements,
    reference_engine,
    write_variant,
)

NAMES = {"qkv", "queries", "keys", "values", "output", "gate_up", "down"}


@pytest.fixture(scope="module")
def scales(checkpoint, tmp_path_factory):
    path = tmp_path_factory.mktemp("scales") / "llama.json"
    assert calibrate(checkpoint("llama"), path).exit_code == 0
    return path


def load(model, calibration, **settings):
    fp8 = {"backend": "sim", "quantization": "fp8", "kv_cache_dtype": "fp8"}
    config = RunnerConfig(model=model, calibration=calibration, **SMALL | fp8 | settings)
    ModelRunner(config).load_model()


def layers_of(path):
    return json.loads(path.read_text())["layers"]


@pytest.mark.parametrize("backend", ["cpu", "sim"])
def test_the_maxima_are_of_real_tokens_alone(checkpoint, tmp_path, backend):
    folder, save = checkpoint("llama"), tmp_path / "scales.json"
    lines = [{"prompt_token_ids": [17, 90, 41], "max_tokens": 1}]
    assert calibrate(folder, save, "--backend", backend, lines=lines).exit_code == 0
    model = Checkpoint(folder).specs(Ranks(), 8)
    x, block = model.embedding().tokens[[17, 90, 41]], model.block(0)
    x = x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-6) * block.attention_norm.weight
    first, second = layers_of(save)
    assert first.keys() == second.keys() == NAMES
    assert first["qkv"] == pytest.approx(abs(x).max(), rel=0.01)
    values = x @ block.attention.key_value.value.weight.T
    assert first["values"] == pytest.approx(abs(values).max(), rel=0.02)
    assert not [name for name in os.environ if "MEASURE" in name]


def test_ranks_give_the_maxima_of_one_and_each_serves_with_them(checkpoint, tmp_path):
    folder = write_variant("llama", tmp_path, num_attention_heads=4, num_key_value_heads=2)
    one, two = tmp_path / "one.json", tmp_path / "two.json"
    calibrate(folder, one)
    assert calibrate(folder, two, "--tensor-parallel-size", 2).exit_code == 0
    assert layers_of(two) == [pytest.approx(layer, rel=1e-4) for layer in layers_of(one)]
    settings = {"quantization": "fp8", "kv_cache_dtype": "fp8", "calibration": two}
    settings |= {"max_model_len": 24, "max_num_seqs": 1, "max_num_batched_tokens": 8}
    with card_engine(folder, tensor_parallel_size=2, **settings) as engine:
        prompts = [prompt_of(12)]
        results = engine.generate(prompts, SamplingParams(max_tokens=10, logprobs=0))
        assert_compiled_nothing(engine)
    assert disagreements(reference_engine(folder), prompts, results)[0].mean() < 0.35


def test_a_bad_line_is_reported_and_the_others_are_measured(checkpoint, tmp_path):
    save, good = tmp_path / "scales.json", {"prompt": "Hello"}
    bad = [{"promt": "Hi"}, {"prompt_token_ids": [10**6]}]
    result = calibrate(checkpoint("llama"), save, lines=bad)
    assert result.exit_code == 2 and "no request ran" in result.stderr and not save.exists()
    result = calibrate(
        checkpoint("llama"), save, "--json", "--quantization", "fp8", lines=[*bad, good]
    )
    assert result.exit_code == 1 and "2 of 3 requests failed" in result.stderr
    assert json.loads(result.stdout)["requests"] == 1 and len(layers_of(save)) == 2


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda saved: saved["layers"][1].pop("keys"), "no scale for keys in layer 1"),
        (lambda saved: saved["layers"][1].update(down=0), "down in layer 1 is zero.*make it 1"),
        (lambda saved: saved["layers"][0].update(qkv=-2), "qkv in layer 0 is -2"),
        (lambda saved: saved["layers"][0].update(qkv=float("nan")), "finite"),
        (lambda saved: saved["layers"].pop(), "another model, 'llama.*1 layers.*has 2"),
        (lambda saved: saved.update(version=2), "version 2; this release reads 1"),
        (lambda saved: saved.update(version="2" * 999), r"version '2+\.\.\.2+';"),
        (lambda saved: saved.update(model="a\nb", fingerprint=""), r"model, 'a\\nb'"),
        (lambda saved: saved.clear(), "not a calibration"),
    ],
)
def test_a_faulty_file_is_refused(checkpoint, scales, tmp_path, edit, message):
    with pytest.raises(ConfigError, match=message):
        load(checkpoint("llama"), edited(scales, tmp_path / "edited.json", edit))


def test_scales_must_exist_and_be_this_models(checkpoint, scales, tmp_path):
    for model, path, settings, message in (
        (write_variant("llama", tmp_path), scales, {}, "another model.*the weights differ"),
        (checkpoint("llama"), None, {}, "needs a scale for qkv in layer 0.*hpu-runner calibrate"),
        (checkpoint("llama"), None, {"quantization": None}, "needs a scale for queries"),
        (checkpoint("llama"), tmp_path / "none", {}, "none: No such file"),
        (checkpoint("llama"), tmp_path / "model.safetensors", {}, "calibration .*safetensors: "),
    ):
        with pytest.raises(ConfigError, match=message):
            load(model, path, **settings)


def test_fastdeploys_measurements_load_and_those_of_ranks_can_be_joined(checkpoint, tmp_path):
    attention = ("qkv_proj", "q_matmul", "cachek_matmul", "cachev_matmul", "s_matmul", "o_proj")
    mlp = ("up_gate_proj", "down_proj", "experts.up_gate_proj", "experts.3.down_proj")
    modules = [f"self_attn.{name}" for name in attention] + [f"mlp.{name}" for name in mlp]
    lines = [
        f"ernie.layers.{layer}.{module}.activation_scale\t{share * (at + 10 * layer)}\n"
        for share in (0.5, 1.0, 0.25)
        for layer in range(2)
        for at, module in enumerate(modules, 1)
    ]
    path = tmp_path / "model_measurement.txt"
    path.write_text("".join(lines))
    expected = {"qkv": 11, "queries": 12, "keys": 13, "values": 14, "output": 16, "gate_up": 17}
    expected |= {"down": 18, "experts.gate_up": 19, "experts.3.down": 20}
    assert Calibration.load(path).layers[1].items() >= expected.items()
    load(checkpoint("llama"), path)
    for last in ("ernie.layers.0\t1\n", lines[0].replace("0.5", "half")):
        path.write_text("".join(lines) + last)
        with pytest.raises(ConfigError, match="line 61 is not one of FastDeploy's"):
            load(checkpoint("llama"), path)
