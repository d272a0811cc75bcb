"""A checkpoint that would run wrongly is refused when it is opened, in one sentence."""

import json
import subprocess
import sys

import numpy as np
import pytest

from hpu_runner.errors import ModelError
from hpu_runner.models.checkpoint import Checkpoint
from hpu_runner.text.tokenizer import Tokenizer
from tests.support.checkpoints import write_json

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 269060552\n"
INDEX = "model.safetensors.index.json"
SHARD = "model-00002-of-00003.safetensors"
SENTENCE_CONFIG = "config_sentence_transformers.json"
LONGROPE = {"type": "longrope", "short_factor": [1] * 6, "long_factor": [2] * 5}
UP = "model.layers.1.mlp.up_proj.weight"


def assert_refused(model, *words):
    with pytest.raises(ModelError) as caught:
        Checkpoint.open(model)
    message = str(caught.value)
    assert all(word in message for word in words), message
    assert "\n" not in message


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("llama", {"model_type": "gemma"}, ["'gemma'", "llama, qwen2"]),
        ("llama", {"model_type": None}, ["has no model_type"]),
        ("llama", {"rope_theta": 1e308}, ["rope_theta"]),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 1e308}}, ["factor"]),
        ("qwen2", {"rope_scaling": {"type": "yarn", "beta_fast": 1e-320}}, ["beta_fast"]),
        ("llama", {"architectures": ["LlamaForTokenClassification"]}, ["LlamaForToken"]),
        ("llama", {"quantization_config": {"quant_method": "hqq"}}, ["quantization_config"]),
        ("llama", {"hidden_act": "relu2"}, ["hidden_act", "relu2"]),
        ("llama", {"hidden_size": ...}, ["hidden_size is required"]),
        ("llama", {"num_attention_heads": 0}, ["num_attention_heads"]),
        ("llama", {"num_hidden_layers": True}, ["num_hidden_layers"]),
        ("llama", {"num_hidden_layers": 10**9}, ["lacks the tensor model.layers.2."]),
        ("llama", {"num_hidden_layers": 1}, ["no place for", "model.layers.1.", "6 more"]),
        ("llama", {"num_key_value_heads": 4}, ["multiple of num_key_value_heads"]),
        ("llama", {"head_dim": 7}, ["even head_dim"]),
        ("llama", {"head_dim": 2**30}, ["q_proj", "[72, 72]"]),
        ("llama", {"eos_token_id": "</s>"}, ["eos_token_id"]),
        ("llama", {"sliding_window": 64}, ["sliding_window"]),
        ("llama", {"partial_rotary_factor": 0.5}, ["partial_rotary_factor"]),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, ["partial_rotary_factor"]),
        ("llama", {"rope_parameters": {"full_attention": {"rope_theta": 9}}}, ["layer type"]),
        ("llama", {"rope_parameters": {"rope_type": "longrope"}}, ["needs short_factor"]),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, ["rope_scaling", "dynamic"]),
        ("llama", {"rope_scaling": {"type": "linear"}}, ["needs factor"]),
        ("llama3", {"tie_word_embeddings": False}, ["lacks the tensor lm_head.weight"]),
        ("llama3", {"head_dim": ...}, ["q_proj", "[32, 40]", "[40, 40]"]),
        ("llama-biased", {"mlp_bias": False}, ["no place for", "down_proj.bias"]),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, ["linear_attention"]),
        ("qwen3", {"layer_types": ["full_attention"]}, ["layer_types", "every one"]),
        (
            "llama",
            {"model_type": "phi3", "architectures": ..., "partial_rotary_factor": 0.25},
            ["3 values"],
        ),
        ("llama", {"rope_scaling": LONGROPE}, ["long_factor", "6 numbers"]),
        ("ernie4_5", {"remove_tail_layer": True}, ["remove_tail_layer"]),
        ("qwen3_moe", {"num_experts_per_tok": 9}, ["9 experts", "there are 8"]),
        ("qwen3_moe", {"hidden_act": "gelu"}, ["hidden_act"]),
        ("qwen3_moe", {"decoder_sparse_step": 2}, ["lacks the tensor model.layers.0.mlp.gate_"]),
        ("ernie4_5_moe", {"moe_gate_act": "sigmoid"}, ["moe_gate_act", "sigmoid"]),
        ("ernie4_5_moe", {"moe_layer_end_index": 1}, ["lacks the tensor model.layers.2.mlp.gate_"]),
        ("gpt2", {"add_cross_attention": True}, ["add_cross_attention"]),
        ("bert", {"position_embedding_type": "relative_key"}, ["relative_key"]),
        ("bert", {"is_decoder": True}, ["is_decoder"]),
        ("bert-rerank", {"id2label": {"0": "no", "1": "yes"}}, ["classifier.weight", "[2, 52]"]),
        ("t5", {"feed_forward_proj": "gated-mish"}, ["feed_forward_proj", "gated-mish"]),
        ("t5", {"decoder_start_token_id": ...}, ["decoder_start_token_id"]),
    ],
)
def test_a_config_that_is_wrong_or_not_implemented(altered, name, settings, words):
    assert_refused(altered(name, **settings), *words)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model_type": "qwen2_vl", "vision_config": {"depth": 32}}, ["images", "vision_config"]),
        ({"model_type": "whisper", "num_mel_bins": 80}, ["audio", "num_mel_bins"]),
        ({"model_type": "qwen3_next", "linear_num_key_heads": 16}, ["linear attention"]),
        ({"model_type": "x", "text_config": {"layer_types": ["mamba"]}}, ["state-space"]),
        ({"model_type": ..., "ssm_cfg": {"layer": "Mamba2"}}, ["state-space", "ssm_cfg"]),
        ({"architectures": ["LlavaLlamaForCausalLM"], "mm_vision_tower": "clip"}, ["images"]),
        ({"num_hidden_layers": 3, "mamba_d_state": 16}, ["state-space"]),  # and no missing tensor
    ],
)
def test_a_model_of_another_kind_is_refused_as_that(altered, settings, words):
    assert_refused(altered("llama", **settings), "not implemented", *words)


def test_a_text_model_may_keep_the_keys_of_a_vision_tower(altered):
    assert Checkpoint.open(altered("llama", vision_config={"depth": 32})).info.job == "generate"


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda t: t.pop(UP), ["lacks", UP]),
        (lambda t: t.update({UP: t[UP].T}), [UP, "[72, 139]", "[139, 72]"]),
        (lambda t: t.update({UP: t[UP].astype(np.int64)}), [UP, "I64"]),
        (lambda t: t.update({f"{UP}_old": t[UP]}), ["no place for", f"{UP}_old"]),
        (lambda t: t.update({f"{UP}_scale": t[UP]}), ["no quantization_config", f"{UP}_scale"]),
    ],
)
def test_a_missing_misshapen_or_surplus_tensor(altered, edit, words):
    assert_refused(altered("llama", edit), *words)


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_file_cut_short(altered, kept):
    path = altered("llama3") / SHARD
    path.write_bytes(path.read_bytes()[:kept])
    assert_refused(path.parent, SHARD, "cut short")


def test_a_missing_shard(altered):
    folder = altered("llama3")
    (folder / SHARD).unlink()
    assert_refused(folder, "lacks the shard", SHARD)


def test_a_tensor_in_two_shards(altered):
    folder = altered("llama3")
    (folder / SHARD).write_bytes((folder / "model-00001-of-00003.safetensors").read_bytes())
    assert_refused(folder, "is in both", SHARD)


@pytest.mark.parametrize("file", [SHARD, INDEX, "config.json"])
def test_a_git_lfs_pointer(altered, file):
    folder = altered("llama3")
    (folder / file).write_text(LFS_POINTER)
    assert_refused(folder, file, "git lfs pull")


def test_pickled_weights_alone(altered):
    folder = altered("llama")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert_refused(folder, "pytorch_model.bin", "convert them to safetensors")
    (folder / "pytorch_model.bin").unlink()
    assert_refused(folder, "has no weights")


@pytest.mark.parametrize("absolute", [False, True])
def test_an_index_that_points_outside_its_folder(altered, absolute):
    folder, other = altered("llama3"), altered("llama3")
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"][UP] = str(other / SHARD) if absolute else f"../{other.name}/{SHARD}"
    write_json(folder / INDEX, index)
    assert_refused(folder, INDEX, "outside its folder")


@pytest.mark.parametrize(
    ("name", "file", "text", "words"),
    [
        ("llama", "config.json", '{"a": 1,\n}', "not valid JSON"),
        ("llama", "config.json", "[" * 100_000, "not valid JSON"),
        ("llama", "config.json", "[]", "JSON object"),
        ("llama", "generation_config.json", '{"eos_token_id": [1.5]}', "eos_token_id"),
        ("llama3", INDEX, "{}", "no weight_map"),
        ("llama3", INDEX, '{"weight_map": {"a": []}}', "file name"),
        ("bert", "modules.json", "{}", "list of modules"),
        ("bert", "modules.json", '[{"type": "Transformer"}, {"type": "a.Dense"}]', "Dense"),
        ("bert", "modules.json", '[{"type": "Pooling", "path": "../x"}]', "outside its folder"),
        ("bert", "1_Pooling/config.json", '{"pooling_mode_max_tokens": true}', "max_tokens"),
        ("bert", "1_Pooling/config.json", '{"pooling_mode": ["cls", "mean"]}', "cls + mean"),
        ("bert", "sentence_bert_config.json", '{"max_seq_length": "long"}', "max_seq_length"),
        ("bert", SENTENCE_CONFIG, '{"truncate_dim": 8}', "truncate_dim"),
        ("bert", SENTENCE_CONFIG, '{"default_prompt_name": "q"}', "not one of the prompts"),
    ],
    ids=lambda value: value[:24],
)
def test_a_broken_json_file(altered, name, file, text, words):
    folder = altered(name)
    (folder / file).write_text(text)
    assert_refused(folder, file, words)


def test_a_default_prompt_that_is_left_out_of_the_pooling(altered):
    folder = altered("bert")
    write_json(folder / "1_Pooling/config.json", {"pooling_mode": "mean", "include_prompt": False})
    assert Checkpoint.open(folder).info.text_prefix == ""
    write_json(folder / SENTENCE_CONFIG, {"prompts": {"q": "Q: "}, "default_prompt_name": "q"})
    assert_refused(folder, "include_prompt")


def test_a_tokenizer_that_is_a_git_lfs_pointer(tmp_path):
    (tmp_path / "tokenizer.json").write_text(LFS_POINTER)
    with pytest.raises(ModelError, match="git lfs pull"):
        Tokenizer.find(tmp_path)


def test_a_path_that_is_not_a_checkpoint(checkpoint, tmp_path):
    assert_refused(tmp_path, "config.json")
    assert_refused(tmp_path / "absent", "neither a folder nor")
    assert_refused(checkpoint("llama") / "model.safetensors", "give the folder")


def test_checking_does_not_wait_for_paddle(checkpoint):
    code = (
        "import sys; from hpu_runner.models.checkpoint import Checkpoint;"
        "Checkpoint.open(sys.argv[1]); sys.exit('paddle' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, checkpoint("llama")], check=True)
