"""Llama's dense relatives against transformers, on prompts that are several windows long."""

import functools

import pytest

from hpu_runner import Engine, ModelRunner, SamplingParams
from hpu_runner.models.checkpoint import read_config
from tests.models.test_sharding import on_threads
from tests.oracle import expected
from tests.support.against_oracle import assert_same_output, config_for, generate
from tests.support.checkpoints import write_json
from tests.support.checkpoints_dense import DENSE, PHI3_SHORT, write_dense
from tests.support.driving import prompt_of
from tests.support.on_card import (
    assert_compiled_nothing,
    assert_greedy_as_reference,
    card_engine,
    reference_engine,
)

PROMPTS = [prompt_of(70), prompt_of(19, 1), prompt_of(1, 2)]
GREEDY = SamplingParams(max_tokens=6, ignore_eos=True, logprobs=0)
SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 6,
    "num_attention_heads": 8,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda name: write_dense(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def no_warmup(monkeypatch):
    monkeypatch.setenv("HPU_WARMUP_BUCKET", "0")


def cases_of(name):
    """transformers gives a short sequence longrope's other factors."""
    return expected("dense")[name][2 if name == "phi3" else 0 :]


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", DENSE)
def test_float32_gives_the_same_tokens_and_logprobs(folder, no_warmup, name, backend):
    runner = ModelRunner.from_config(config_for(folder(name), backend))
    assert_same_output(generate(runner, cases_of(name)), cases_of(name))


def test_longrope_takes_its_short_factors_up_to_the_trained_length(folder, no_warmup):
    cases = expected("dense")["phi3"][:2]
    runner = ModelRunner.from_config(config_for(folder("phi3"), "cpu", max_model_len=PHI3_SHORT))
    assert_same_output(generate(runner, cases), cases)


@pytest.mark.parametrize("name", DENSE)
def test_two_ranks_give_them_too(folder, no_warmup, name):
    cases = cases_of(name)[-1:]
    for transcript in on_threads(folder(name), "cpu", lambda runner, _: generate(runner, cases), 2):
        assert_same_output(transcript, cases)


@pytest.mark.parametrize("name", ["phi3", "granite", "gemma2", "gemma3"])
def test_batches_and_chunks_change_no_bit(folder, no_warmup, name):
    def engine(**limits):
        settings = {"dtype": "bfloat16", "max_model_len": 96, "block_size": 16, "num_blocks": 64}
        return Engine.from_pretrained(folder(name), backend="cpu", **settings, **limits)

    together = engine(max_num_seqs=3, max_num_batched_tokens=13).generate(PROMPTS, GREEDY)
    alone = engine(max_num_seqs=1, max_num_batched_tokens=96).generate(PROMPTS, GREEDY)
    assert [x.logprobs for x in together] == [x.logprobs for x in alone]


@pytest.mark.parametrize("name", DENSE)
def test_the_card_agrees_and_compiles_only_in_warmup(folder, name):
    engine = card_engine(folder(name), max_num_seqs=2)
    results = engine.generate(PROMPTS, GREEDY)
    assert_greedy_as_reference(reference_engine(folder(name)), PROMPTS, results)
    assert_compiled_nothing(engine)


def config_of(tmp_path, **values):
    write_json(tmp_path / "config.json", SIZES | values)
    return read_config(tmp_path)[1]


@pytest.mark.parametrize(
    ("values", "windows"),
    [
        ({"model_type": "mistral"}, "xxxxxx"),
        ({"model_type": "mistral", "sliding_window": None}, "......"),
        (
            {"model_type": "mistral", "layer_types": ["full_attention", "sliding_attention"] * 3},
            ".x.x.x",
        ),
        ({"model_type": "qwen3", "num_key_value_heads": 8, "max_window_layers": 0}, "......"),
        ({"model_type": "qwen3", "use_sliding_window": True, "max_window_layers": 4}, "....xx"),
        ({"model_type": "smollm3", "use_sliding_window": True, "sliding_window": 4096}, "...x.."),
        ({"model_type": "gemma2"}, "x.x.x."),
        ({"model_type": "gemma3_text"}, "xxxxx."),
    ],
)
def test_the_layers_that_have_a_window(tmp_path, values, windows):
    config = config_of(tmp_path, **values)
    assert [config.window(i) for i in range(6)] == [{"x": 4096, ".": None}[c] for c in windows]


def test_null_turns_a_soft_cap_off(tmp_path):
    config = config_of(tmp_path, model_type="gemma2", attn_logit_softcapping=None)
    assert (config.attn_logit_softcapping, config.final_logit_softcapping) == (None, 30)


def test_gemma3_reads_both_spellings_of_its_rotary_settings(tmp_path):
    scaling = {"rope_type": "linear", "factor": 8.0}
    by_type = {
        "full_attention": scaling | {"rope_theta": 9.0},
        "sliding_attention": {"rope_theta": 7.0},
    }
    for spelling in (
        {"rope_parameters": by_type},
        {"rope_scaling": scaling, "rope_theta": 9.0, "rope_local_base_freq": 7.0},
    ):
        config = config_of(tmp_path, model_type="gemma3_text", **spelling)
        assert (config.rope.rope_theta, config.rope.stretch) == (9, 8)
        assert (config.sliding_rope.rope_theta, config.sliding_rope.stretch) == (7, 1)


def test_gemma_goes_by_hidden_activation_alone(tmp_path):
    """The two forms of GELU are too close for the tiny checkpoints to tell apart."""
    assert config_of(tmp_path, model_type="gemma2", hidden_act="gelu").hidden_act == "gelu_tanh"
    assert config_of(tmp_path, model_type="gemma2", hidden_activation="gelu").hidden_act == "gelu"
