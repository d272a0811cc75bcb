"""One model can be saved in many ways. Each gives transformers' output."""

import json

import numpy as np
import psutil
import pytest

from hpu_runner import Engine, ModelRunner
from hpu_runner.models.checkpoint import Checkpoint
from hpu_runner.models.info import Pooling
from hpu_runner.ops.cache_layout import CacheLayout
from hpu_runner.ops.groups import Ranks
from tests.oracle import expected
from tests.support.against_oracle import assert_same_output, config_for, generate, pool
from tests.support.checkpoints import write_json
from tests.support.driving import finish, request


def assert_runs_as(folder, name):
    cases = expected("greedy")[name][1:2]
    runner = ModelRunner.from_config(config_for(folder, "cpu"))
    assert_same_output(generate(runner, cases), cases)


@pytest.mark.parametrize("name", ["llama3", "llama-biased", "qwen2"])
def test_rope_parameters_means_what_rope_scaling_does(checkpoint, altered, name):
    old = json.loads((checkpoint(name) / "config.json").read_text())
    new = {"rope_theta": old.get("rope_theta"), **old["rope_scaling"]}
    assert_runs_as(altered(name, rope_parameters=new, rope_scaling=..., rope_theta=...), name)


def test_a_top_level_rope_theta_means_what_rope_parameters_does(altered):
    assert_runs_as(altered("qwen3", rope_parameters=..., rope_theta=1e6), "qwen3")


def test_yarn_stretches_the_length_limit(altered):
    assert Checkpoint.open(altered("qwen2", max_position_embeddings=256)).info.max_positions == 1024


def test_head_dim_sizes_the_cache(checkpoint):
    assert Checkpoint.open(checkpoint("llama3")).cache_layout(Ranks()) == CacheLayout.uniform(
        2, 2, 8
    )


def test_a_stored_copy_of_a_tied_head_is_not_loaded_twice(checkpoint, altered):
    folder = altered(
        "qwen3", lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"]})
    )
    assert Checkpoint.open(folder).specs(Ranks(), 8).head() is None
    assert_runs_as(folder, "qwen3")


def test_a_stored_head_that_differs_is_used_though_the_config_ties_it(altered):
    assert_runs_as(altered("llama", tie_word_embeddings=True), "llama")
    # This is how transformers 5 saves Flan-T5.
    folder = altered("t5-gated", tie_word_embeddings=True, scale_decoder_outputs=False)
    assert_runs_as(folder, "t5-gated")


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq"),
        ("gpt2", "transformer.h.1.attn.masked_bias"),
        ("t5", "encoder.embed_tokens.weight"),
    ],
)
def test_harmless_extra_tensors_are_accepted(altered, name, extra):
    assert_runs_as(altered(name, lambda t: t.update({extra: np.ones(3, np.float32)})), name)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"sliding_window": 1024}),
        ("llama", {"architectures": ...}),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "never_run.Model"}}),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 2}),
        ("qwen3_moe", {"num_experts": ..., "num_local_experts": 8}),
    ],
)
def test_settings_that_change_nothing_are_accepted(altered, name, settings):
    assert_runs_as(altered(name, **settings), name)


@pytest.mark.parametrize("name", ["llama", "llama3"])
def test_files_from_a_windows_editor_load_as_clean_ones(checkpoint, altered, name):
    unset = ["rope_parameters", "quantization_config", "sliding_window", "mlp_bias", "hidden_act"]
    folder = altered(name, **dict.fromkeys(unset), _name_or_path="模型")
    for path in folder.glob("*.json"):
        text = json.dumps(json.loads(path.read_bytes()), indent=1, ensure_ascii=False)
        path.write_bytes(f"\n{text}\n\n".replace("\n", "\r\n").encode("utf-8-sig"))
    assert Checkpoint.open(folder).info == Checkpoint.open(checkpoint(name)).info
    assert_runs_as(folder, name)


def test_tensors_at_odd_offsets_load(altered):
    folder = altered("llama")
    data = (folder / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    shifted = (end - 7).to_bytes(8, "little") + data[8:end] + b" " + data[end:]
    (folder / "model.safetensors").write_bytes(shifted)
    assert_runs_as(folder, "llama")


def test_each_end_token_of_either_file_ends_a_request(altered):
    cases = expected("greedy")["llama"]
    ends = [case["tokens"][0] for case in cases]
    folder = altered("llama", eos_token_id=ends[0])
    write_json(folder / "generation_config.json", {"eos_token_id": ends[1:]})
    runner = ModelRunner.from_config(config_for(folder, "cpu"))
    for case in cases:
        transcript = finish(runner, request("a", case["prompt"], ignore_eos=False))
        assert (transcript.tokens["a"], transcript.reasons["a"]) == (case["tokens"][:1], "stop")


@pytest.mark.parametrize(
    ("config", "mode"),
    [
        ({"pooling_mode": "cls"}, "first"),
        ({"pooling_mode": ["mean"]}, "mean"),
        ({"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": None}, "last"),
    ],
)
def test_pooling_follows_the_checkpoint(altered, config, mode):
    folder = altered("bert")
    write_json(folder / "1_Pooling/config.json", config)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 100})
    info = Checkpoint.open(folder).info
    assert (info.pooling, info.max_positions) == (Pooling(mode, normalize=True), 100)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_last_token_pooling_gives_the_last_state(altered, backend):
    folder = altered("bert-cls")
    write_json(folder / "1_Pooling/config.json", {"pooling_mode": "lasttoken"})
    cases = expected("pooling")["bert-cls"]
    got = pool(ModelRunner.from_config(config_for(folder, backend, max_model_len=160)), cases)
    np.testing.assert_allclose(got, [case["last_state"] for case in cases], rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "job", "given", "read_as"),
    [
        ("bert", "embed", [["Été A"]], [["q: été a"]]),
        ("bert-rerank", "rerank", ["Why", ["So"]], ["q: why", ["so"]]),
    ],
)
def test_the_default_prompt_and_lower_case_apply(checkpoint, altered, name, job, given, read_as):
    folder = altered(name)
    prompts = {"prompts": {"query": "Q: ", "document": None}, "default_prompt_name": "query"}
    write_json(folder / "config_sentence_transformers.json", prompts)
    write_json(folder / "sentence_bert_config.json", {"do_lower_case": True})
    with (
        Engine.from_pretrained(folder, backend="cpu") as tuned,
        Engine.from_pretrained(checkpoint(name), backend="cpu") as plain,
    ):
        assert getattr(tuned, job)(*given) == getattr(plain, job)(*read_as)
        assert getattr(tuned, job)(*given) != getattr(plain, job)(*given)


@pytest.mark.parametrize(("saved", "length"), [(90, 90), (10**30, 160), (None, 160)])
def test_an_encoders_length_may_be_its_tokenizers(altered, saved, length):
    folder = altered("bert")
    write_json(folder / "tokenizer_config.json", {"model_max_length": saved})
    assert Checkpoint.open(folder).info.max_positions == length


def test_a_bare_encoder_gives_its_mean_state(altered):
    folder = altered("bert")
    (folder / "modules.json").unlink()
    cases = expected("pooling")["bert"]
    means = pool(ModelRunner.from_config(config_for(folder, "cpu", max_model_len=160)), cases)
    lengths = np.linalg.norm(means, axis=1, keepdims=True)
    assert lengths.min() > 2
    np.testing.assert_allclose(means / lengths, [case["pooled"] for case in cases], atol=1e-3)


@pytest.mark.parametrize("backend", ["reference", "cpu", "sim"])
@pytest.mark.parametrize("name", ["qwen3_moe", "t5", "bert-rerank"])
def test_a_loaded_model_holds_on_to_no_file(altered, name, backend):
    folder = altered(name)
    runner = ModelRunner(config_for(folder, backend, "auto", max_model_len=160))
    runner.load_model()
    assert not [at.path for at in psutil.Process().memory_maps() if str(folder) in at.path]
