"""Mixtral, GLM-4.5, DeepSeek and gpt-oss against transformers."""

import functools
import json
import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from hpu_runner import Engine, ModelRunner, SamplingParams
from hpu_runner.errors import ModelError
from hpu_runner.models.checkpoint import Checkpoint
from tests.models.test_sharding import on_threads
from tests.oracle import expected
from tests.support.against_oracle import assert_same_output, config_for, generate
from tests.support.checkpoints import save_tensors, write_json
from tests.support.checkpoints_moe import MOE, write_moe
from tests.support.driving import prompt_of
from tests.support.on_card import (
    NEAR_TIE,
    assert_compiled_nothing,
    card_engine,
    disagreements,
    reference_engine,
    router_ties,
)

PROMPTS = [prompt_of(70), prompt_of(19, 1), prompt_of(1, 2)]
GREEDY = SamplingParams(max_tokens=6, ignore_eos=True, logprobs=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda name: write_moe(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def changed(folder, tmp_path):
    def copy(name, **settings):
        shutil.copytree(folder(name), tmp_path, dirs_exist_ok=True)
        config = json.loads((tmp_path / "config.json").read_text())
        write_json(tmp_path / "config.json", config | settings)
        return tmp_path

    return copy


@pytest.fixture
def no_warmup(monkeypatch):
    monkeypatch.setenv("HPU_WARMUP_BUCKET", "0")


def assert_as_transformers(model, name, backend="cpu"):
    cases = expected("moe")[name]
    assert_same_output(generate(ModelRunner.from_config(config_for(model, backend)), cases), cases)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", MOE)
def test_float32_gives_the_same_tokens_and_logprobs(folder, no_warmup, name, backend):
    assert_as_transformers(folder(name), name, backend)


@pytest.mark.parametrize(("data", "whole_experts"), [(1, False), (2, True)])
@pytest.mark.parametrize("name", MOE)
def test_ranks_give_them_too(folder, no_warmup, name, data, whole_experts):
    def work(runner, ranks):
        cases = [expected("moe")[name][2 - ranks.data.rank]]
        transcript = generate(runner, cases)
        runner.close()
        return transcript, cases

    for transcript, cases in on_threads(folder(name), "cpu", work, 2, data, whole_experts):
        assert_same_output(transcript, cases)


@pytest.mark.parametrize("name", ["mixtral", "deepseek_v3"])
def test_experts_may_be_stacked_as_transformers_holds_them(changed, no_warmup, name):
    model = changed(name)
    tensors = {}
    for key, values in load_file(model / "model.safetensors").items():
        for old, new in (("w1", "gate_proj"), ("w3", "up_proj"), ("w2", "down_proj")):
            key = key.replace(old, new)
        tensors[key.replace("block_sparse_moe", "mlp")] = values
    for experts in {match[0] for key in tensors if (match := re.match(r".*\.experts", key))}:
        count = len(tensors[experts.replace("experts", "gate.weight")])
        gate, up, down = (
            np.stack([tensors.pop(f"{experts}.{i}.{part}_proj.weight") for i in range(count)])
            for part in ("gate", "up", "down")
        )
        tensors[f"{experts}.gate_up_proj"] = np.concatenate([gate, up], axis=1)
        tensors[f"{experts}.down_proj"] = down
    save_tensors(tensors, model / "model.safetensors", "float32")
    assert_as_transformers(model, name)


def test_kimi_k2_is_deepseek_v3(changed, no_warmup):
    assert_as_transformers(changed("deepseek_v3", model_type="kimi_k2"), "deepseek_v3")


@pytest.mark.parametrize("name", ["glm4_moe", "deepseek_v3", "gpt_oss"])
def test_batches_and_chunks_change_no_bit(folder, no_warmup, name):
    def engine(**limits):
        settings = {"dtype": "bfloat16", "max_model_len": 96, "block_size": 16, "num_blocks": 64}
        return Engine.from_pretrained(folder(name), backend="cpu", **settings, **limits)

    together = engine(max_num_seqs=3, max_num_batched_tokens=13).generate(PROMPTS, GREEDY)
    alone = engine(max_num_seqs=1, max_num_batched_tokens=96).generate(PROMPTS, GREEDY)
    assert [x.logprobs for x in together] == [x.logprobs for x in alone]


@pytest.mark.parametrize("name", ["glm4_moe", "deepseek_v3", "gpt_oss"])
def test_the_card_agrees_but_at_near_ties_and_compiles_only_in_warmup(folder, name):
    engine = card_engine(folder(name), max_num_seqs=2)
    results = engine.generate(PROMPTS, GREEDY.replace(max_tokens=12, logprobs=20))
    errors, gaps = disagreements(reference_engine(folder(name)), PROMPTS, results)
    clear = ~router_ties(engine, PROMPTS, results)
    assert clear.sum() >= 12  # of 36; groups make near ties about twice as common
    assert max(errors[clear].max(), gaps[clear].max()) < NEAR_TIE
    assert max(errors[clear].mean(), np.median(errors)) < NEAR_TIE / 8
    assert_compiled_nothing(engine)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("deepseek_v3", {"n_group": 5}, "n_group should split the experts"),
        ("deepseek_v3", {"n_group": 12, "topk_group": 6}, "groups of 2 or more"),
        ("deepseek_v3", {"topk_group": 5}, "topk_group should be at most n_group"),
        ("deepseek_v2", {"n_group": 6, "topk_group": 1}, "leave num_experts_per_tok experts"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek_v2", {"topk_method": "noaux_tc"}, "topk_method"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("glm4_moe", {"num_nextn_predict_layers": 0}, r"no place for: model\.layers\.3\."),
        ("glm4_moe", {"num_hidden_layers": 2}, r"no place for: model\.layers\.3\."),
        ("mixtral", {"num_experts_per_tok": 6}, "6 experts, but there are 5"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(changed, name, settings, message):
    with pytest.raises(ModelError, match=message):
        Checkpoint.open(changed(name, **settings))
