"""Encoders and decoders that embed, rerank and classify, against sentence-transformers."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from hpu_runner import Engine, ModelError, Request, RequestError, SamplingParams
from hpu_runner.models.checkpoint import Checkpoint
from hpu_runner.text.tokenizer import Tokenizer
from tests.oracle import QUERY, REAL_POOLING_MODELS, TEXTS, expected
from tests.support.checkpoints import save_tensors, write_checkpoint, write_json, write_pooling
from tests.support.checkpoints_dense import write_dense
from tests.support.checkpoints_pooling import (
    ANSWER,
    MOODS,
    POOLING_MODELS,
    amend,
    job_of,
    write_pooling_checkpoint,
)
from tests.support.on_card import assert_compiled_nothing, card_engine

DECODERS = [name for name in POOLING_MODELS if name.startswith(("qwen", "llama", "gpt"))]
CHUNKED = {"max_num_batched_tokens": 23, "block_size": 4}


def run(engine, job, texts=TEXTS, **options):
    """[texts, values]. Labels are in the order of their names."""
    if job == "embed":
        return np.array([each.embedding[:64] for each in engine.embed(texts, **options)])
    if job == "rerank":
        return np.array([each.score for each in engine.rerank(QUERY, texts, **options)])
    return by_label([each.probabilities for each in engine.classify(texts, **options)])


def by_label(rows):
    return np.array([[row[label] for label in sorted(row)] for row in rows])


def wanted(name, case="plain"):
    rows = expected("pooling_jobs")[name][case]
    return by_label(rows) if isinstance(rows[0], dict) else np.array(rows)


def assert_close(actual, desired):
    np.testing.assert_allclose(actual, desired, rtol=0, atol=1e-4)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", POOLING_MODELS)
def test_float32_gives_the_oracles_values(engine_for, name, backend):
    engine, job = engine_for(name, backend=backend), job_of(name)
    assert_close(run(engine, job), wanted(name))
    if job == "embed":
        assert_close(run(engine, job, TEXTS[:1], prompt_name="query"), wanted(name, "query"))
    if job == "rerank":
        assert_close(run(engine, job, instruction="Be fair."), wanted(name, "instructed"))
        short = engine_for(name, backend=backend, max_model_len=48)
        assert_close(run(short, job, truncate=True), wanted(name, "cut"))


@pytest.mark.parametrize("name", ["mpnet", "llama-embed", "qwen3-rerank", "gpt2-classify"])
def test_the_card_gives_them_in_bfloat16_and_compiles_nothing(checkpoint, name):
    budget = 32 if name in DECODERS else 160
    limits = {"max_model_len": 158 if budget > 32 else 192, "max_num_seqs": 2}
    with card_engine(checkpoint(name), max_num_batched_tokens=budget, **limits) as engine:
        errors, want = run(engine, job_of(name)) - wanted(name), wanted(name)
        assert abs(errors).max() < (0.02 * abs(want).max() if job_of(name) == "embed" else 0.1)
        assert_compiled_nothing(engine)


@pytest.mark.parametrize(("name", "job"), REAL_POOLING_MODELS.items())
def test_released_weights(name, job):
    with Engine.from_pretrained(name, backend="cpu", dtype="float32") as engine:
        assert_close(run(engine, job), wanted(name))
        assert engine.classify(TEXTS[1:2])[0].label == "NEGATIVE"


@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_gives_the_same_bits_in_chunks_and_from_the_cache(engine_for, name):
    job, whole = job_of(name), engine_for(name, enable_prefix_caching=False)
    alone = np.concatenate([run(whole, job, [text]) for text in TEXTS])
    engine = engine_for(name, **CHUNKED, enable_overlap=True, num_blocks=48)
    assert (run(engine, job, TEXTS * 2) == np.concatenate([alone, alone])).all()
    averages = name == "llama-embed"  # which needs every state
    assert (engine.stats()["prefix_cache_hit_tokens"] == 0) == averages


@pytest.mark.parametrize("name", ["llama-embed", "qwen3-rerank"])
def test_a_language_model_still_generates_and_pools_meanwhile(engine_for, name):
    engine, job = engine_for(name, **CHUNKED, enable_overlap=True), job_of(name)
    info = engine._loop.runner.model_info
    assert (info.job, info.max_positions, info.eos_token_ids) == ("generate", 1024, (2,))
    params = SamplingParams(max_tokens=40, ignore_eos=True)
    [before] = engine.generate(["Once"], params)
    deltas = engine.stream(["Once"], params)
    next(deltas)
    assert_close(run(engine, job), wanted(name))
    assert list(deltas)[-1].result == before


def test_a_runner_refuses_part_of_a_prompt_that_it_averages(engine_for, tmp_path):
    folder = write_pooling_checkpoint("qwen3-embed", tmp_path)
    write_pooling(folder, "mean_tokens", normalize=False)
    with pytest.raises(RequestError, match="cannot reuse part"):
        engine_for(folder)._loop.runner.check_request(Request("a", [5, 6], num_computed_tokens=1))


def test_pooling_files_that_cannot_be_served_do_not_stop_a_language_model(engine_for, tmp_path):
    write_pooling(write_checkpoint("llama", tmp_path), "max_tokens", normalize=False)
    engine = engine_for(tmp_path)
    assert engine.generate(["a"], SamplingParams(max_tokens=1))[0].error is None
    with pytest.raises(ModelError, match=r"cannot embed.*max_tokens"):
        engine.embed(["a"])
    with pytest.raises(ModelError, match=r"cannot rerank.*template"):
        engine.rerank("q", ["a"])


def test_qwen3_reranker_as_first_released_gets_its_prompt(engine_for, tmp_path, caplog):
    folder = write_checkpoint("qwen3", tmp_path)
    file = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = file["model"]["vocab"]
    for old, new in {"ð": "yes", "ñ": "no", "<|stop|>": "<|im_start|>"}.items():
        vocabulary[new] = vocabulary.pop(old)
    file["added_tokens"][3]["content"] = "<|im_start|>"
    write_json(folder / "tokenizer.json", file)
    before = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
        'and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        "<|im_start|>user\n<Instruct>: Find cats\n<Query>: Who {0}?\n"
    )
    after = "<Document>: Tom<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    engine = engine_for(folder)
    forced = [
        SamplingParams(max_tokens=1, logprobs=0, allowed_token_ids=[vocabulary[word]])
        for word in ("yes", "no")
    ]
    yes, no = (answer.logprobs[0] for answer in engine.generate([before + after] * 2, forced))
    assert_close(engine.rerank("Who {0}?", ["Tom"], instruction="Find cats")[0].score, yes - no)
    assert_close(engine.rerank(before, [after])[0].score, yes - no)
    assert "Qwen3-Reranker's prompt" in caplog.text


def test_a_query_that_leaves_no_room_is_refused(engine_for):
    engine = engine_for("qwen3-rerank", max_model_len=24)
    assert "without the text" in engine.rerank("q" * 30, ["a"], truncate=True)[0].error


def test_answer_tokens_outside_the_vocabulary_are_refused(engine_for, tmp_path):
    folder = write_pooling_checkpoint("qwen3-rerank", tmp_path)
    write_json(folder / "1_LogitScore/config.json", ANSWER | {"true_token_id": 999})
    assert "token 999" in engine_for(folder).rerank("q", ["a"])[0].error


def test_classify_names_the_likeliest_label_and_spares_a_bad_texts_neighbours(engine_for):
    good, long, bad = engine_for("distilbert-classify").classify([TEXTS[0], "x" * 200, 3])
    want = expected("pooling_jobs")["distilbert-classify"]["plain"][0]
    assert (good.label, list(good.probabilities)) == (
        max(want, key=want.get),
        ["sad", "calm", "glad"],
    )
    assert (long.label, long.probabilities) == (None, None)
    assert "truncate" in long.error and "expected text" in bad.error


def test_a_classifier_beside_a_nested_language_model_is_found(tmp_path):
    folder = write_dense("gemma3", tmp_path)
    tensors = load_file(folder / "model.safetensors")
    hidden = next(values for name, values in tensors.items() if "embed_tokens" in name).shape[1]
    tensors["score.weight"] = np.ones((3, hidden), np.float32)
    save_tensors(tensors, folder / "model.safetensors", "float32")
    amend(folder / "config.json", architectures=["Gemma3ForSequenceClassification"], id2label=MOODS)
    assert Checkpoint.open(folder).info.labels == tuple(MOODS.values())


def test_normalize_and_prompt_name(engine_for):
    engine, plain = engine_for("roberta"), wanted("roberta")
    unit = plain / np.linalg.norm(plain, axis=1, keepdims=True)
    assert_close(run(engine, "embed", normalize=True), unit)
    with pytest.raises(RequestError, match=r"'qeury' is not among.*query"):
        engine.embed(["a"], prompt_name="qeury")


def test_max_model_len_reads_past_the_default_cut_up_to_the_real_positions(engine_for, tmp_path):
    folder = write_pooling_checkpoint("mpnet", tmp_path)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 32})
    assert "158 at most" in engine_for(folder).embed(TEXTS)[1].error
    assert_close(run(engine_for(folder, max_model_len=158), "embed"), wanted("mpnet"))
    with pytest.raises(ValueError, match="only 158 positions"):
        engine_for(folder, max_model_len=159)


@pytest.mark.parametrize(
    ("name", "keys", "cause"),
    [
        ("distilbert-classify", {"id2label": dict.fromkeys("012", "same")}, "same name"),
        ("distilbert-classify", {"id2label": dict(zip("123", "abc", strict=True))}, "0 to 2"),
        ("distilbert-classify", {"problem_type": "regression"}, "regression"),
        ("distilbert-classify", {"activation": "mish"}, "activation"),
        ("roberta", {"pad_token_id": 159}, "no room"),
        ("roberta", {"architectures": ["RobertaForCausalLM"]}, "not implemented"),
        ("qwen3-embed", {"is_causal": False}, "both directions"),
        ("qwen3-embed", {"architectures": ["Qwen3ForTokenClassification"]}, "not implemented"),
    ],
)
def test_refusals(tmp_path, name, keys, cause):
    amend(write_pooling_checkpoint(name, tmp_path) / "config.json", **keys)
    with pytest.raises(ModelError, match=cause):
        Checkpoint.open(tmp_path).info.require(job_of(name), name)


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_word_list_stands_in_for_tokenizer_json(tmp_path, line_end):
    write_json(tmp_path / "config.json", {"model_type": "distilbert"})
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "cafe", "##s", "!"]
    (tmp_path / "vocab.txt").write_bytes("".join(word + line_end for word in words).encode())
    assert Tokenizer.find(tmp_path).encode("Cafés! no") == [2, 4, 5, 6, 1, 3]
