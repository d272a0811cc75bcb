"""The gated MLP. I: its width."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from hpu_runner.ops.sim.arrays import BF16, F8, Array, rounded, silu, wide
from hpu_runner.ops.sim.card import Launch
from hpu_runner.ops.sim.checks import expect, expect_rank, refuse
from hpu_runner.ops.sim.fused import fp8
from hpu_runner.ops.sim.fused.call import Call
from hpu_runner.ops.sim.prices import Cost, Work, product


def gated(projected: Array, activation: Callable[[Array], Array]) -> Array:
    """float32 [..., 2 * I], with the gate's half first -> [..., I]"""
    projected, width = rounded(projected, BF16), projected.shape[-1] // 2
    return rounded(rounded(activation(projected[..., :width]), BF16) * projected[..., width:], BF16)


def gated_work(tokens: float, down: Array, copies: float = 1) -> list[Work]:
    """Of `copies` MLPs that share the tokens, and whose last matrix is like `down` [I, H]."""
    width, hidden = down.shape
    return [
        product(tokens, hidden, 2 * width, copies, down.itemsize),
        Work(moved=3 * tokens * width * BF16.itemsize),
        product(tokens, width, hidden, copies, down.itemsize),
    ]


def fused_mlp(
    hidden_states: Array,
    proj_weight: Array,
    up_weight: Array | None,
    down_weight: Array,
    hidden_states_scale: Array | None,
    proj_scale: Array | None,
    up_scale: Array | None,
    intermediate_hidden_states_scales: Array | None,
    down_scale: Array | None,
    permuted_weights: bool,
) -> Call:
    """[..., H] -> [..., H]"""
    scales = fp8.group(
        (BF16,), hidden_states_scale=hidden_states_scale, proj_scale=proj_scale,
        intermediate_hidden_states_scales=intermediate_hidden_states_scales, down_scale=down_scale,
    )  # fmt: skip
    up_scales = fp8.group((BF16,), up_scale=up_scale)
    if bool(up_scales) != (bool(scales) and up_weight is not None):
        refuse("up_scale goes with an FP8 up_weight")
    dtype = F8 if scales else BF16
    expect_rank("hidden_states", hidden_states, max(2, min(3, hidden_states.ndim)), BF16)
    expect_rank("down_weight", down_weight, 2)
    shapes = [
        x.shape for x in (hidden_states, proj_weight, down_weight, up_weight) if x is not None
    ]
    if permuted_weights:
        proj_weight, down_weight = proj_weight.T, down_weight.T
        up_weight = None if up_weight is None else up_weight.T
    hidden, width = hidden_states.shape[-1], len(down_weight)
    expect("proj_weight", proj_weight, dtype, (hidden, width * (2 if up_weight is None else 1)))
    expect("up_weight", up_weight, dtype, (hidden, width))
    expect("down_weight", down_weight, dtype, (width, hidden))
    tokens = hidden_states.size // hidden

    def cost() -> Cost:
        return Cost(gated_work(tokens, down_weight), 3 * tokens * width * BF16.itemsize)

    def compute() -> list[Array]:
        x = wide(hidden_states)
        projected = fp8.scaled_dot(x, proj_weight, scales[:2])
        if up_weight is not None:
            up = fp8.scaled_dot(x, up_weight, scales[:1] + up_scales)
            projected = np.concatenate([projected, up], axis=-1)
        return [fp8.scaled_dot(gated(projected, silu), down_weight, scales[2:])]

    launch = Launch("fused_mlp", (permuted_weights, up_weight is None, dtype), shapes, {}, cost)
    return Call(launch if tokens else None, BF16, [hidden_states.shape], compute)


def fused_mlp_bf16(
    hidden_states: Array, proj_weight: Array, up_weight: Array | None, down_weight: Array
) -> Call:
    return fused_mlp(
        hidden_states, proj_weight, up_weight, down_weight, None, None, None, None, None, False
    )
