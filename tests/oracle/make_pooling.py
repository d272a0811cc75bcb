"""Remake pooling_jobs.json, where sentence-transformers is installed."""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import pipeline

from tests.oracle import QUERY, REAL_POOLING_MODELS, TEXTS
from tests.support.checkpoints_pooling import POOLING_MODELS, job_of, write_pooling_checkpoint

KEPT = 64  # values of an embedding


def rounded(values):
    return np.round(np.array(values, float), 6).tolist()


def embed(model):
    embedder = SentenceTransformer(model, device="cpu")
    return {
        "plain": rounded(embedder.encode(TEXTS)[:, :KEPT]),
        "query": rounded(embedder.encode(TEXTS[:1], prompt_name="query")[:, :KEPT]),
    }


def rerank(model):
    reranker = CrossEncoder(model, device="cpu", activation_fn=torch.nn.Identity())
    pairs = [(QUERY, text) for text in TEXTS]
    scores = {
        "plain": reranker.predict(pairs),
        "instructed": reranker.predict(pairs, prompt="Be fair."),
    }
    reranker.max_seq_length = 48
    return {key: rounded(x) for key, x in (scores | {"cut": reranker.predict(pairs)}).items()}


def classify(model):
    found = pipeline("text-classification", model, top_k=None, device="cpu")(TEXTS)
    return {"plain": [{each["label"]: rounded(each["score"]) for each in row} for row in found]}


def main():
    jobs, cases = {"embed": embed, "rerank": rerank, "classify": classify}, {}
    for name in POOLING_MODELS:
        with tempfile.TemporaryDirectory() as folder:
            cases[name] = jobs[job_of(name)](str(write_pooling_checkpoint(name, folder)))
    for name, job in REAL_POOLING_MODELS.items():
        cases[name] = jobs[job](name)
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(case)}" for name, case in cases.items())
    (Path(__file__).parent / "pooling_jobs.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
