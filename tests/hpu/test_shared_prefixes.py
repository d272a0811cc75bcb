"""Decode rows read a prefix that they share once."""

import random

import numpy as np

from hpu_runner import SamplingParams
from hpu_runner.forward_meta import shared_prefixes
from hpu_runner.forward_meta.buckets.plan import BucketPlan
from hpu_runner.forward_meta.shapes import Limits
from hpu_runner.forward_meta.shared_prefixes import find_shared
from tests.support.driving import prompt_of
from tests.support.on_card import (
    assert_compiled_nothing,
    assert_greedy_as_reference,
    card_engine,
    reference_engine,
    runner_of,
)


def test_each_row_of_a_tile_sees_its_own_positions_and_no_others():
    rng, size, strips, found = random.Random(0), 128, (16, 64, 100, 200, 400), 0
    for _ in range(60):
        ids = iter(rng.sample(range(20000), 20000))
        stems = [[next(ids) for _ in range(rng.randint(1, 150))] for _ in range(rng.randint(1, 4))]
        rows = rng.randint(0, 40)
        tables, ends = np.full((rows, 160), 7, np.int32), np.zeros(rows, np.int32)
        for row in range(rows):
            own = rng.choice(stems)[: rng.choice([999, 999, rng.randint(0, 150)])]
            own += [next(ids) for _ in range(rng.randint(1, 5))]
            tables[row, : len(own)], ends[row] = own, len(own) * size - rng.randrange(size)
        tiles = find_shared(tables, np.arange(rows), ends, strips, size)
        members = [row for tile in tiles for row in tile.rows]
        assert len(members) == len(set(members))
        found += len(members)
        for tile in tiles:
            assert len(tile.rows) <= 16
            assert len(tile.blocks) <= tile.opened.shape[1] in strips
            for row, opened in zip(tile.rows, tile.opened, strict=True):
                needed = np.bincount(tables[row, np.arange(ends[row]) // size], minlength=20000)
                assert opened[: len(tile.blocks)].tolist() == needed[tile.blocks].tolist()
                assert opened.sum() == ends[row]
    assert found > 300


def test_rows_on_shared_documents_answer_as_the_reference(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(shared_prefixes, "_TILE", 0)  # at these sizes no launch would pay
    monkeypatch.setattr(shared_prefixes, "_GATHERED", 1.2)
    limits = {"max_model_len": 96, "max_num_seqs": 24, "max_num_batched_tokens": 40}
    BucketPlan(
        Limits(**limits, block_size=8), {40: (12,)}, {8: (12,), 24: (12, 60)}, (24,), (40,),
        shared=(4, 16, 24, 48),
    ).save(tmp_path / "plan.json")  # fmt: skip
    folder, tiles = checkpoint("llama"), []
    engine = card_engine(
        folder, bucket_plan=tmp_path / "plan.json", num_blocks=90, enable_overlap=True, **limits
    )
    backend = runner_of(engine).backend
    upload = backend.upload

    def watching(step, **options):
        if sharing := step.meta.decode.sharing:
            tiles.append((len(sharing.tiles), len(sharing.rest.slots), step.meta.shape[0] > 0))
        upload(step, **options)

    backend.upload = watching
    documents = [prompt_of(59, 100)] * 17 + [prompt_of(70, 101)] * 5 + [[], []]
    random.Random(0).shuffle(documents)
    prompts = [document + prompt_of(3, seed) for seed, document in enumerate(documents)]
    results = engine.generate(prompts, SamplingParams(max_tokens=14, ignore_eos=True, logprobs=0))
    assert_greedy_as_reference(reference_engine(folder), prompts, results)
    assert_compiled_nothing(engine)
    counts, others, mixed = zip(*tiles, strict=True)
    assert (max(counts), max(others) > 0, set(mixed)) == (2, True, {False, True})
