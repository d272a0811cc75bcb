"""What a draft model asks of a back end: a second cache beside the first, and one token feed."""

from __future__ import annotations

import numpy as np

from hpu_runner.forward_meta.step import FORWARD, Step
from hpu_runner.ops.cache_layout import CacheLayout
from hpu_runner.ops.specs import EmbeddingSpec, Projection
from hpu_runner.verify.bench import VOCAB, Bench, Case, Results, ints


def _chained(bench: Bench) -> Results:
    """A second model's passes feed one another, and then the first model, with no read between."""
    backend, width = bench.backend, 64
    second = backend.beside(backend.options)
    table = EmbeddingSpec(bench.values(VOCAB, width))
    embed, second_embed = backend.embedding(table), second.embedding(table)
    bench.allocate_cache(CacheLayout.uniform(1, 1, width))
    second.allocate_cache(CacheLayout.uniform(1, 1, width), bench.tables.pad_block)

    def fed(rows: list[int]) -> Step:
        meta = bench.meta([], [(slot, 9, 1) for slot in range(len(rows))])
        meta.feed_rows = bench.pad([*[-1] * meta.prefill.num_tokens, *rows], -1)
        meta.token_ids[meta.feed_rows >= 0] = 0
        return Step({FORWARD: meta})

    metas = [fed(rows).meta for rows in ([-1, -1], [0, 2])]
    outputs = [bench.output([0, 1], feeds=True) for _ in metas]
    outputs[0].feed_places, outputs[1].feed_places = ints([0, 2]), ints([1, 3])
    # A head's logits are float32 on every back end. These have a clear winner in each row.
    head = second.head(Projection(np.eye(VOCAB, width, dtype=np.float32)))
    winners = [bench.random.permutation(width)[: len(each.rows)] for each in outputs]
    states = [second.from_host(np.eye(width, dtype=np.float32)[each]) for each in winners]
    second.upload(Step(dict(zip("ab", metas, strict=True)), outputs, chained=True))
    for meta, output, rows in zip(metas, outputs, states, strict=True):
        second.feed(meta)
        embedded = second_embed(meta.ids_remove_padding, meta)
        second.sample(head(rows), output)
    step = fed([3, -1, 0, 1, 2])
    backend.upload(step, overlapped=True)
    taken = embed(step.meta.ids_remove_padding, step.meta)
    yield "the second model's input", bench.read(embedded, metas[-1])
    yield "the first model's input", bench.read(taken, step.meta)


CASES = (Case("tokens fed by a draft model", _chained, 1),)
