"""An adapter that would not give PEFT's results is refused, with the cause."""

import json

import numpy as np
import pytest

from hpu_runner import ConfigError, ModelError
from tests.support.adapters import write_adapter
from tests.support.driving import make_runner

LAYER = "base_model.model.model.layers.0"
UP = f"{LAYER}.mlp.up_proj"


@pytest.fixture(scope="module")
def runner(checkpoint):
    return make_runner(checkpoint("llama"), max_loras=1, max_lora_rank=8)


def assert_refused(runner, folder, reason):
    with pytest.raises(ModelError, match=reason):
        runner.load_lora("bad", folder)
    assert runner.list_loras() == []


@pytest.mark.parametrize(
    "change",
    [
        {"peft_type": "IA3"},
        {"use_dora": True},
        {"bias": "all"},
        {"lora_bias": True},
        {"modules_to_save": ["lm_head"]},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"alora_invocation_tokens": [5]},
        {"target_parameters": ["experts.down_proj"]},
        {"init_lora_weights": "pissa_niter_4"},
        {"rank_pattern": {"(": 2}},
        {"alpha_pattern": {"(?i)q_proj": 2}},
        {"lora_alpha": float("nan")},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_setting(runner, tmp_path, change):
    write_adapter("few", runner.model_folder, tmp_path, **change)
    assert_refused(runner, tmp_path, f"adapter_config.json: {next(iter(change))}")


def test_a_pattern_that_would_match_for_hours(runner, tmp_path):
    write_adapter("few", runner.model_folder, tmp_path)
    path = tmp_path / "adapter_config.json"
    slow = {"rank_pattern": {r"((.|..)+(.|..)*)+\4\5\d{9}": 2}}
    path.write_text(json.dumps(json.loads(path.read_text()) | slow))
    assert_refused(runner, tmp_path, "is too slow")


def add_pair(module):
    return lambda tensors: [tensors.linear(f"{module}.lora_{side}", 4, 4) for side in "AB"]


def fill(value):
    return lambda tensors: tensors[f"{UP}.lora_B.weight"].fill(value)


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (add_pair("base_model.model.lm_head"), "updates lm_head"),
        (add_pair("base_model.model.model.layers.9.mlp.up_proj"), "layers.9.mlp.up_proj, which"),
        (add_pair(UP), "another model .its/base.*up_proj has 4 inputs and 4 outputs"),
        (lambda t: t.random(f"{LAYER}.lora_embedding_A", 4, 4, std=1), "has .*lora_embedding_A"),
        (lambda t: t.pop(f"{UP}.lora_A.weight"), "only one of lora_A and lora_B"),
        (lambda t: t.random(f"{UP}.lora_A.weight", 4, std=1), "should be a matrix"),
        (lambda t: t.clear(), "no weights"),
        (fill(np.nan), "huge or not finite"),
        (fill(1e30), "huge or not finite"),
    ],
)
def test_its_tensors(runner, tmp_path, edit, reason):
    base = {"base_model_name_or_path": "its/base"}
    write_adapter("few", runner.model_folder, tmp_path, edit=edit, **base)
    assert_refused(runner, tmp_path, reason)


def test_ranks_layers_and_files(runner, tmp_path):
    model = runner.model_folder
    assert_refused(runner, write_adapter("patterns", model, tmp_path), "17, and max_lora_rank is 8")
    assert_refused(runner, write_adapter("few", model, tmp_path, r=5), "lacks the rank 5")
    shallow = write_adapter("few", model, tmp_path, target_modules=["v_proj"])
    assert_refused(runner, shallow, "another model.*no weights for model.layers.1.self_attn.v_proj")
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    assert_refused(runner, tmp_path, "pickled")
    assert_refused(runner, model, "cannot read .*adapter_config.json")


def test_models_and_layers_that_take_none(checkpoint, tmp_path):
    with pytest.raises(ConfigError, match="decoder-only models, not T5"):
        make_runner(checkpoint("t5"), max_loras=1)
    model = checkpoint("qwen3_moe")
    with pytest.raises(ModelError, match=r"experts\.\d\.up_proj, which .* cannot adapt"):
        make_runner(model, lora_modules={"a": write_adapter("few", model, tmp_path)})
