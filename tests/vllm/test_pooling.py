"""Embeddings, scores and labels through vLLM. The standalone engine is the oracle."""

import math
import shutil

import numpy as np
import openai
import pytest
import vllm
from safetensors.numpy import load_file, save_file
from vllm.config import PoolerConfig
from vllm.lora.request import LoRARequest

from hpu_runner import Engine, RunnerError, SamplingParams
from tests.support.checkpoints_pooling import amend
from tests.vllm import faults
from tests.vllm.servers import MODEL_NAME, serve

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
AS_IT_IS = "PreTrainedTokenizerFast"  # or transformers rebuilds a BERT's tokenizer as WordPiece
QUERY = "Where is it?"
TEXTS = ["It is here.", "No.", "Paris is the capital of France.", "Far, far away from here."] * 3
LIMITS = {"max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 64}
FLAGS = [f"--{key.replace('_', '-')}={value}" for key, value in LIMITS.items()]


def alone(folder, job, *arguments, **options):
    with Engine.from_pretrained(folder, backend="cpu") as engine:
        return getattr(engine, job)(*arguments, **options)


def test_the_server_embeds(tmp_path):
    expected = [result.embedding for result in alone(EMBEDDER, "embed", TEXTS)]
    with serve(EMBEDDER, tmp_path / "log", *FLAGS, faults.FLAG, **faults.VARIABLES) as server:

        def embed(texts, **options):
            answer = server.client.embeddings.create(
                model=MODEL_NAME, input=texts, extra_body=options
            )
            return [each.embedding for each in answer.data]

        assert embed(TEXTS) == expected
        (raw,) = embed(TEXTS[:1], use_activation=False)
        assert (length := math.hypot(*raw)) > 2
        assert np.divide(raw, length) == pytest.approx(expected[0], abs=1e-6)
        (score,) = server.ask("/score", queries=TEXTS[0], documents=TEXTS[2])["data"]
        assert score["score"] == pytest.approx(np.dot(expected[0], expected[2]), abs=1e-6)
        assert server.metric("scheduled_tokens_total", "hpu_runner") > len(TEXTS)
        with pytest.raises(openai.BadRequestError):
            embed("word " * 64)

        faults.assert_ends_the_server(
            server, "spoil_the_output", lambda: embed("a"), "cannot go on serving"
        )


def test_the_server_reranks_scores_and_classifies(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("bert-rerank"), tmp_path / "model")
    inputs = ["input_ids", "token_type_ids"]
    amend(folder / "tokenizer_config.json", tokenizer_class=AS_IT_IS, model_input_names=inputs)
    tensors = load_file(folder / "model.safetensors")
    tensors["bert.embeddings.position_embeddings.weight"][60] = np.nan  # for a long text alone
    save_file(tensors, folder / "model.safetensors")
    logits = [result.score for result in alone(folder, "rerank", QUERY, TEXTS)]
    scores = pytest.approx([1 / (1 + math.exp(-logit)) for logit in logits], abs=1e-6)
    labels = [result.probabilities for result in alone(folder, "classify", TEXTS)]

    with serve(folder, tmp_path / "log", *FLAGS) as server:
        with pytest.raises(openai.InternalServerError, match="not finite"):
            server.ask("/classify", input=[[7] * 62])
        ranked = server.ask("/rerank", query=QUERY, documents=TEXTS)["results"]
        raw = server.ask("/score", queries=QUERY, documents=TEXTS, use_activation=False)["data"]
        classified = server.ask("/classify", input=TEXTS)["data"]
    assert [each["relevance_score"] for each in sorted(ranked, key=lambda r: r["index"])] == scores
    assert [each["score"] for each in raw] == logits
    for each, expected in zip(classified, labels, strict=True):
        assert each["probs"] == pytest.approx(list(expected.values()), abs=1e-6)


@pytest.mark.parametrize("name", ["qwen3-embed", "llama-embed"])
def test_a_decoder_embeds_in_chunks(checkpoint, name):
    """One reads the last token, after a prefix hit; the other averages, and also generates."""
    folder = checkpoint(name)
    expected = np.array([each.embedding for each in alone(folder, "embed", TEXTS)])[:, :8]
    limits = LIMITS | {"max_num_batched_tokens": 12, "block_size": 4}
    limits["hf_overrides"] = {"is_matryoshka": True}
    llm = vllm.LLM(str(folder), runner="pooling", enable_chunked_prefill=True, **limits)
    params = vllm.PoolingParams(dimensions=8, use_activation=True)
    results = llm.embed(TEXTS, pooling_params=params, use_tqdm=False)
    llm.llm_engine.engine_core.shutdown()
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    assert np.array([r.outputs.embedding for r in results]) == pytest.approx(expected, abs=1e-6)


def test_a_refused_text_of_full_length_fails_alone(checkpoint, tmp_path):
    """Though its model can generate, and the text would leave no room for a token."""
    folder, absent = checkpoint("llama-embed"), LoRARequest("absent", 1, str(tmp_path / "absent"))
    llm = vllm.LLM(str(folder), runner="pooling", enable_lora=True, **LIMITS)
    prompts = [{"prompt_token_ids": [7] * LIMITS["max_model_len"]}, QUERY]
    refused, served = llm.embed(prompts, lora_request=[absent, None], use_tqdm=False)
    llm.llm_engine.engine_core.shutdown()
    assert np.isnan(refused.outputs.embedding).all()
    (expected,) = alone(folder, "embed", [QUERY])
    assert served.outputs.embedding == pytest.approx(expected.embedding, abs=1e-6)


def test_a_language_model_reranks_by_its_answer(checkpoint):
    """As vLLM serves Qwen3-Reranker. The score is that of yes, among yes and no."""
    folder, prompt, words = checkpoint("qwen3"), "Is it? It is.", ["n", "y"]
    with Engine.from_pretrained(folder, backend="cpu") as engine:
        tokens = [engine.tokenizer.encode(word, add_special_tokens=False)[0] for word in words]
        params = SamplingParams(max_tokens=1, logprob_token_ids=tokens)
        no, yes = np.exp(list(engine.generate([prompt], params)[0].top_logprobs[0].values()))
    overrides = {"architectures": ["Qwen3ForSequenceClassification"]}
    overrides |= {"classifier_from_token": words, "is_original_qwen3_reranker": True}
    llm = vllm.LLM(str(folder), runner="pooling", hf_overrides=overrides, **LIMITS)
    (result,) = llm.score("Is it?", " It is.", use_tqdm=False)
    llm.llm_engine.engine_core.shutdown()
    assert result.outputs.score == pytest.approx(yes / (yes + no), rel=1e-4)


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("bert", {"pooler_config": PoolerConfig(pooling_type="CLS")}, "by MEAN, and vLLM asks"),
        ("bert", {"enable_prefix_caching": True}, "cannot reuse a prefix"),
        ("bert", {"enable_chunked_prefill": True}, "reads a text whole"),
        ("llama", {"runner": "pooling"}, "cannot embed"),
    ],
)
def test_what_would_give_another_vector_is_refused(checkpoint, name, settings, named):
    with pytest.raises(RunnerError, match=named):
        vllm.LLM(str(checkpoint(name)), **LIMITS, **settings)
