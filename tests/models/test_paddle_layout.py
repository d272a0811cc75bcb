"""ERNIE 4.5 in Paddle's layout gives what the same weights give in transformers."""

import random
from contextlib import closing

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from hpu_runner import ModelRunner, SamplingParams
from hpu_runner.engine.chat_template import ChatTemplate
from hpu_runner.errors import ModelError
from hpu_runner.models.checkpoint import Checkpoint, read_config
from hpu_runner.ops.groups import Ranks
from hpu_runner.text.tokenizer import Tokenizer
from tests.models.test_refusals import LFS_POINTER, assert_refused
from tests.models.test_sharding import on_threads
from tests.oracle import expected
from tests.support.against_oracle import assert_same_output, config_for, generate
from tests.support.checkpoints import write_json
from tests.support.ernie_paddle import ADDED, CORPUS, write_paddle, write_sentencepiece

BIAS = "e_score_correction_bias"


@pytest.fixture(autouse=True)
def no_warmup(monkeypatch):
    monkeypatch.setenv("HPU_WARMUP_BUCKET", "0")


@pytest.mark.parametrize(
    ("name", "backend", "spelling"),
    [
        ("ernie4_5", "cpu", {"head_dim": 20}),
        ("ernie4_5", "cpu", {"root": "model.", "fused": False}),
        ("ernie4_5_moe", "reference", {}),
        ("ernie4_5_moe", "cpu", {"fused": False}),
    ],
)
def test_it_gives_transformers_output(tmp_path, name, backend, spelling):
    cases = expected("greedy")[name]
    runner = ModelRunner.from_config(config_for(write_paddle(name, tmp_path, **spelling), backend))
    assert_same_output(generate(runner, cases), cases)
    assert runner.model_info.stored_dtype == "bfloat16"


@pytest.mark.parametrize("experts", [False, True])
def test_fused_tensors_are_split_over_ranks(tmp_path, experts):
    folder, cases = write_paddle("ernie4_5_moe", tmp_path), expected("greedy")["ernie4_5_moe"][:2]
    work = lambda runner, _: generate(runner, cases)  # noqa: E731
    for transcript in on_threads(folder, "cpu", work, 2, experts=experts):
        assert_same_output(transcript, cases)


@pytest.mark.parametrize("tied", [False, True])
def test_a_stored_head(tmp_path, tied):
    """A head of its own is [H, V]. A tied one is a copy of the embedding."""
    path = write_paddle("ernie4_5", tmp_path, tie_word_embeddings=tied) / "model.safetensors"
    tensors, cases = load_file(path), expected("greedy")["ernie4_5"][:2]
    table = tensors["ernie.embed_tokens.weight"]
    save_file(tensors | {"lm_head.weight": np.ascontiguousarray(table if tied else table.T)}, path)
    assert_same_output(generate(ModelRunner.from_config(config_for(tmp_path, "cpu")), cases), cases)


def test_absent_keys_take_fastdeploys_defaults(tmp_path):
    absent = dict.fromkeys(("rope_theta", "moe_num_shared_experts", "moe_layer_start_index"))
    config = read_config(write_paddle("ernie4_5_moe", tmp_path, **absent))[1]
    assert [getattr(config, key) for key in absent] == [10_000, 0, 0]
    absent["transformers_version"] = "5.0.0"
    config = read_config(write_paddle("ernie4_5_moe", tmp_path, **absent))[1]
    assert (config.rope_theta, config.moe_num_shared_experts) == (500_000, 2)


def test_a_routing_bias_is_needed_only_with_moe_use_aux_free(tmp_path):
    opened = Checkpoint.open(write_paddle("ernie4_5_moe", tmp_path, drop=(BIAS,)))
    assert opened.specs(Ranks(), 8).block(1).experts.routing_bias is None
    assert_refused(
        write_paddle("ernie4_5_moe", tmp_path, drop=(BIAS,), moe_use_aux_free=True), BIAS
    )


def test_a_refusal_names_the_stored_tensor(tmp_path):
    folder = write_paddle("ernie4_5", tmp_path, head_dim=10)
    assert_refused(folder, "ernie.layers.0.self_attn.qkv_proj.weight", "[72, 200]", "[72, 100]")


@pytest.fixture
def ernie(tmp_path):
    write_json(tmp_path / "config.json", {"model_type": "ernie4_5_moe"})
    return tmp_path


def test_texts_get_the_ids_that_sentencepiece_gives(ernie):
    oracle, tokenizer = write_sentencepiece(ernie), Tokenizer.find(ernie)
    generator, words = (
        random.Random(0),
        [*" ".join(CORPUS).split(), " ", " ", "\n", "é", "🙂", "907"],
    )
    for text in [*CORPUS, *("".join(generator.choices(words, k=12)) for _ in range(200))]:
        assert tokenizer.encode(text) == oracle.encode(text)
        assert tokenizer.decode(oracle.encode(text)) == text


def test_special_and_added_tokens_are_cut_out_first(ernie):
    oracle, tokenizer = write_sentencepiece(ernie), Tokenizer.find(ernie)
    tokens = tokenizer.encode(f"<|begin_of_sentence|> the{''.join(ADDED)}</s>")
    added = range(len(oracle), len(oracle) + 3)
    assert tokens == [oracle["<|begin_of_sentence|>"], *oracle.encode(" the"), *added, 2]
    assert tokenizer.decode(tokens) == " the<think>"
    assert tokenizer.named_tokens["sep_token"] == "<|end_of_sentence|>"


def test_a_chat_template_has_the_named_tokens(ernie):
    write_sentencepiece(ernie)
    with closing(ChatTemplate(ernie, Tokenizer.find(ernie), 1000)) as template:
        text = template.render([{"role": "user", "content": "hi"}], SamplingParams())
    assert text == "<|begin_of_sentence|>user: hi<|end_of_sentence|>"


@pytest.mark.parametrize(
    ("data", "words"),
    [(LFS_POINTER.encode(), "git lfs pull"), (b"\xff" * 9, "cannot be read"), (b"", "cut short")],
    ids=["pointer", "damaged", "empty"],
)
def test_a_broken_tokenizer_model(ernie, data, words):
    (ernie / "tokenizer.model").write_bytes(data)
    with pytest.raises(ModelError, match=words):
        Tokenizer.find(ernie)


def test_a_tokenizer_model_that_would_give_other_ids(ernie):
    write_sentencepiece(ernie, add_dummy_prefix=True)
    with pytest.raises(ModelError, match="add_dummy_prefix"):
        Tokenizer.find(ernie)


def test_the_card_gives_the_same_bits_for_both_layouts(checkpoint, tmp_path):
    def logprobs(folder):
        runner = ModelRunner.from_config(config_for(folder, "sim", "bfloat16"))
        transcript = generate(runner, expected("greedy")["ernie4_5_moe"][1:2])
        return transcript.tokens, [entry.logprob for entry in transcript.logprobs["0"]]

    assert logprobs(write_paddle("ernie4_5_moe", tmp_path)) == logprobs(checkpoint("ernie4_5_moe"))
