"""Tiles of every kind give what the reference gives."""

import random

import pytest

from hpu_runner import SamplingParams
from hpu_runner.forward_meta.buckets import tiling
from hpu_runner.forward_meta.buckets.plan import BucketPlan
from hpu_runner.forward_meta.shapes import Limits
from hpu_runner.ops.hpu.attention import FusedAttention
from hpu_runner.ops.hpu.backend import HpuBackend
from tests.support.driving import prompt_of
from tests.support.on_card import (
    assert_compiled_nothing,
    assert_greedy_as_reference,
    card_engine,
    reference_engine,
    runner_of,
)

LIMITS = {"max_model_len": 96, "max_num_seqs": 6, "max_num_batched_tokens": 40}
PLAN = BucketPlan(
    Limits(**LIMITS, block_size=8),
    prefill={16: (3, 12), 40: ()},
    decode={6: (4, 9, 12)},
    mixed_rows=(6,),
    outputs=(40,),
    tiles={(1, 4): (12,), (4, 8): (2, 4)},
)


@pytest.mark.parametrize("path", ["fused", "composed"])
def test_cut_joined_and_batched_rows(checkpoint, tmp_path, monkeypatch, path):
    # At these sizes launches would outweigh all else, and one tile would always win.
    for name, cost in {"_TILE": 300, "_JOIN": 0, "_QUERY": 0, "_KEY": 0}.items():
        monkeypatch.setattr(tiling, name, cost)
    if path == "composed":
        monkeypatch.setattr(HpuBackend, "fused_options", frozenset())
        monkeypatch.delattr(FusedAttention, "takes")
    PLAN.save(tmp_path / "plan.json")
    folder, rng, cuts = checkpoint("llama"), random.Random(0), []
    engine = card_engine(folder, bucket_plan=tmp_path / "plan.json", **LIMITS)
    backend = runner_of(engine).backend
    upload = backend.upload

    def watching(step, **options):
        cuts.append([part.blocks[0].tiles for part in (step.meta.prefill, step.meta.decode)])
        upload(step, **options)

    backend.upload = watching
    lengths = [8, 8, 7, 9, 3, 70, 2, 33, 5, 21]
    prompts = [prompt_of(length, seed) for seed, length in enumerate(lengths)]
    params = [
        SamplingParams(max_tokens=rng.randint(2, 6), ignore_eos=True, logprobs=0) for _ in prompts
    ]
    results = engine.generate(prompts, params)
    assert_greedy_as_reference(reference_engine(folder), prompts, results)
    assert_compiled_nothing(engine)
    assert {tile.shape[:2] for prefill, _ in cuts for tile in prefill} == {(1, 4), (1, 16), (4, 8)}
    assert any(len({tile.shape.strip for tile in decode}) > 1 for _, decode in cuts)
