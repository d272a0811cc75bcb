"""Buckets, recipes and padding for a server's limits, on the simulated card.

    python -m benchmarks.buckets [--requests N] [--json]

Users hold conversations with an `Engine`, each turn repeating the ones before, so that prefix hits,
chunks and mixed steps arise as they do in a chat service. The figures are counts. They depend on
the limits and the traffic and hardly on the model, which is the smallest that will do.
"""

import argparse
import json
import tempfile
from collections import Counter, deque
from pathlib import Path

import numpy as np

from hpu_runner import Engine, SamplingParams
from hpu_runner.forward_meta.buckets.fitting import as_run
from hpu_runner.forward_meta.shapes import StepShape
from tests.support.on_card import write_variant

LIMITS = {"max_model_len": 32768, "max_num_seqs": 128, "max_num_batched_tokens": 2048}
MODEL = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": 32768,
}
SYSTEM_PROMPT = 200
TURNS = 4  # the mean in a conversation
# (median, sigma) of log-normal lengths, in tokens
MESSAGE, DOCUMENT, ANSWER = (60, 1.1), (2500, 0.9), (150, 0.8)
# name: (users at once, share of messages that paste a document)
WORKLOADS = {
    "8 users, messages": (8, 0.0),
    "24 users, 5% documents": (24, 0.05),
    "100 users, 5% documents": (100, 0.05),
}


def converse(engine, users, documents, requests, rng):
    def length(median, sigma):
        return min(1 + int(median * rng.lognormal(0, sigma)), 12000)

    def words(count):
        return rng.integers(10, 200, count).tolist()

    system, sent, ready = words(SYSTEM_PROMPT), [], deque()

    def prompts():
        while len(sent) < requests:
            if len(sent) < users and rng.random() < users / ANSWER[0]:  # they arrive one by one
                ready.append(system)
            while ready and len(sent) < requests:
                kind = DOCUMENT if rng.random() < documents else MESSAGE
                sent.append(ready.popleft() + words(length(*kind)))
                yield sent[-1]
            yield None

    params = (SamplingParams(max_tokens=length(*ANSWER), ignore_eos=True) for _ in range(requests))
    for delta in engine.stream(prompts(), params, partial=False):
        history = sent[delta.index] + delta.result.token_ids
        goes_on = rng.random() > 1 / TURNS and len(history) < 8000
        ready.append(history if goes_on else system)


def record_needs(runner, needs):
    """Count each step's real shape in `needs`, on its way to the card."""
    upload = runner.backend.upload

    def recording(step, **options):
        sizes = [
            int(counts.sum())
            for part in (step.meta.prefill, step.meta.decode)
            for counts in (part.token_counts, part.blocks[0].block_counts)
        ]
        needs[StepShape(*sizes)] += 1
        upload(step, **options)

    runner.backend.upload = recording


def padding(plan, needs):
    """The share of each size that is padding."""
    real = sum(count * np.array(need) for need, count in needs.items())
    run = sum(count * np.array(as_run(plan, need)) for need, count in needs.items())
    names = ("prefill_tokens", "prefill_blocks", "decode_rows", "decode_blocks")
    return dict(zip(names, np.round(1 - real / run, 4).tolist(), strict=True))


def measure(requests):
    with tempfile.TemporaryDirectory() as folder:
        model = write_variant("llama", Path(folder) / "model", **MODEL)
        engine = Engine.from_pretrained(model, backend="sim", strict_shapes=True, **LIMITS)
    runner, needs, rows = engine._loop.runner, Counter(), {}
    plan = runner.buckets
    record_needs(runner, needs)
    for seed, (name, (users, documents)) in enumerate(WORKLOADS.items()):
        needs.clear()
        converse(engine, users, documents, requests, np.random.default_rng(seed))
        rows[name] = padding(plan, needs)
    stats = engine.stats()
    return {"buckets": plan.bucket_counts(), "steps": stats["steps"], **stats["device"]}, rows


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=400, help="in each workload")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    totals, rows = measure(arguments.requests)
    if arguments.json:
        print(json.dumps(totals | {"padding": rows}))
        return
    buckets = totals.pop("buckets")
    print(f"buckets: {sum(buckets.values())} {buckets}")
    print(*(f"{name}: {count}" for name, count in totals.items()), sep="\n")
    print("\n| Padding | Prefill tokens | Prefill blocks | Decode rows | Decode blocks |")
    print("|---" * 5 + "|")
    for name, shares in rows.items():
        print(f"| {name} |", *(f"{share:.1%} |" for share in shares.values()))


if __name__ == "__main__":
    main()
