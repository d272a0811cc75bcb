"""Projections that adapters update: mixed with the base model, replaced, and not in use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from hpu_runner.forward_meta.step import FORWARD, Step
from hpu_runner.ops.cache_layout import CacheLayout
from hpu_runner.ops.contract import PassOp
from hpu_runner.ops.lora import NO_SEAT, Adapter, Factors, LoraLimits, Target
from hpu_runner.ops.specs import AttentionSpec, KeyValueSpec, MlpSpec, Projection, Rotary
from hpu_runner.verify.bench import Bench, Case, Results, Run

_LIMITS = LoraLimits(seats=3, rank=20)
_HIDDEN, _WIDTH = 168, 216
_HEADS, _KV_HEADS, _HEAD_DIM = 6, 3, 32
_SEAT_OF_SLOT = np.array([0, NO_SEAT, 2, 1, 0], np.int32)
_STEPS: Sequence[tuple[list[Run], list[Run]]] = (
    ([(0, 0, 30), (1, 0, 5), (2, 0, 2), (3, 0, 7)], []),
    ([(4, 0, 3)], [(0, 30, 1), (1, 5, 1), (2, 2, 1)]),
    ([], [(3, 7, 1), (1, 6, 1), (4, 3, 1), (0, 31, 1)]),
)

_Project = Callable[..., Projection]  # as `Bench.projection`, and makes it a target


def _mlp(bench: Bench, project: _Project, *, gated: bool) -> PassOp:
    up, down = project(_WIDTH, _HIDDEN, bias=not gated), project(_HIDDEN, _WIDTH, bias=True)
    spec = MlpSpec(up, down, project(_WIDTH, _HIDDEN)) if gated else MlpSpec(up, down, None, "relu")
    mlp = bench.backend.mlp(spec)
    return lambda x, _: mlp(x)


def _attention(bench: Bench, project: _Project) -> PassOp:
    """A card folds the scale and the order of the rotary pairs into its weights."""
    angles = bench.values(bench.limits.max_model_len, _HEAD_DIM // 2)
    key, value = (project(_KV_HEADS * _HEAD_DIM, _HIDDEN, bias=True) for _ in range(2))
    spec = AttentionSpec(
        query=project(_HEADS * _HEAD_DIM, _HIDDEN, bias=True),
        key_value=KeyValueSpec(key, value),
        output=project(_HIDDEN, _HEADS * _HEAD_DIM, bias=True),
        rotary=Rotary(np.cos(angles), np.sin(angles), interleaved=True),
        num_heads=_HEADS,
        num_kv_heads=_KV_HEADS,
        head_dim=_HEAD_DIM,
        scale=0.1,
        cache_layer=0,
    )
    return bench.backend.attention(spec)


def _adapter(bench: Bench, targets: Sequence[Target], rank: int) -> Adapter:
    return {
        target: Factors(
            bench.values(rank, target.shape[1], scale=target.shape[1] ** -0.5),
            bench.values(target.shape[0], rank, scale=rank**-0.5),
            0.5,
        )
        for target in targets
    }


def _adapted(make: Callable[[Bench, _Project], PassOp], bench: Bench) -> Results:
    backend, targets = bench.backend, list[Target]()

    def project(outputs: int, inputs: int, *, bias: bool = False) -> Projection:
        targets.append(Target(str(len(targets)), (outputs, inputs), range(outputs), range(inputs)))
        return replace(bench.projection(outputs, inputs, bias=bias), lora=targets[-1])

    def run(name: str, *, adapted: bool = True) -> Results:
        for prefill, decode in _STEPS:
            meta = bench.meta(prefill, decode)
            if adapted:
                meta.set_adapter_seats(_SEAT_OF_SLOT)
            backend.upload(Step({FORWARD: meta}))
            yield name, bench.read(op(bench.activations(len(meta.token_ids), _HIDDEN), meta), meta)

    op = make(bench, project)
    bench.allocate_cache(CacheLayout.uniform(1, _KV_HEADS, _HEAD_DIM))
    for seat, rank in enumerate((_LIMITS.rank, 1, 8)):
        backend.seat_adapter(seat, _adapter(bench, targets, rank))
    yield from run("three adapters and none")
    backend.seat_adapter(0, _adapter(bench, targets[1::2], 3))
    yield from run("a smaller one in the first seat")
    yield from run("none", adapted=False)


CASES = (
    Case("lora: gated mlp", partial(_adapted, partial(_mlp, gated=True)), 8, lora=_LIMITS),
    Case("lora: plain mlp", partial(_adapted, partial(_mlp, gated=False)), 8, lora=_LIMITS),
    Case("lora: attention", partial(_adapted, _attention), 12, lora=_LIMITS),
)
