"""The gated MLP, alone and as a mixture of experts. I: MLP width. E: experts."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from hpu_runner.ops.sim.arrays import BF16, F32, Array, dot, ranking, rounded, silu, softmax, wide
from hpu_runner.ops.sim.card import Card, refuse
from hpu_runner.ops.sim.fused.checks import expect, expect_no_scales, expect_rank
from hpu_runner.ops.sim.kernels.reductions import comparable

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": silu,
    "relu": lambda x: np.maximum(x, 0),
}


def _gated(
    x: Array, gate: Array, up: Array | None, down: Array, activation: Callable[[Array], Array]
) -> Array:
    """float32 in and out. Without `up`, `gate` is both, with the gate's half first."""
    projected = [rounded(dot(x, weight), BF16) for weight in (gate, up) if weight is not None]
    if up is None:
        projected = [projected[0][..., : len(down)], projected[0][..., len(down) :]]
    return dot(rounded(rounded(activation(projected[0]), BF16) * projected[1], BF16), down)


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
) -> Array:
    """[..., H] -> [..., H]"""
    expect_no_scales(hidden_states_scale, proj_scale, up_scale, down_scale)
    expect_no_scales(intermediate_hidden_states_scales)
    expect_rank("hidden_states", hidden_states, max(2, min(3, hidden_states.ndim)), BF16)
    expect_rank("down_weight", down_weight, 2)
    shapes = [
        x.shape for x in (hidden_states, proj_weight, down_weight, up_weight) if x is not None
    ]
    if permuted_weights:
        proj_weight, down_weight = proj_weight.T, down_weight.T
        up_weight = None if up_weight is None else up_weight.T
    hidden, width = hidden_states.shape[-1], len(down_weight)
    expect("proj_weight", proj_weight, BF16, (hidden, width * (2 if up_weight is None else 1)))
    expect("up_weight", up_weight, BF16, (hidden, width))
    expect("down_weight", down_weight, BF16, (width, hidden))
    if not hidden_states.size:
        return hidden_states.copy()
    Card.in_use.launch("fused_mlp", (permuted_weights, up_weight is None), shapes, {})
    return _gated(wide(hidden_states), proj_weight, up_weight, down_weight, silu).astype(BF16)


def fused_mlp_bf16(
    hidden_states: Array, proj_weight: Array, up_weight: Array | None, down_weight: Array
) -> Array:
    return fused_mlp(
        hidden_states, proj_weight, up_weight, down_weight, None, None, None, None, None, False
    )


def fused_gate_moe(
    hidden_states: Array,
    gate_weights: Array,
    gate_correction_bias: Array | None,
    gate_up_weights: Array,
    down_weights: Array,
    top_k: int,
    norm_topk_prob: bool,
    permuted_weights: bool,
    activation: str,
    experts_min: int,
    experts_max: int,
    chunk_size: int,
) -> Array:
    """[T, H] -> [T, H]: the share of experts `experts_min` to `experts_max`, both included."""
    expect_rank("hidden_states", hidden_states, 2, BF16)
    expect_rank("gate_weights", gate_weights, 2)
    expect_rank("down_weights", down_weights, 3)
    if permuted_weights:
        refuse("it tells packed weights by their shape, which transposed ones do not have")
    if activation not in _ACTIVATIONS:
        refuse(f"what it computes for the activation {activation!r} is unknown")
    hidden, experts, width = hidden_states.shape[1], gate_weights.shape[1], down_weights.shape[1]
    if not (0 <= experts_min <= experts_max < experts and 1 <= top_k <= experts):
        refuse(f"top {top_k} and experts {experts_min} to {experts_max} do not fit in {experts}")
    local = experts_max - experts_min + 1
    expect("gate_weights", gate_weights, F32, (hidden, experts))
    expect("gate_correction_bias", gate_correction_bias, F32, (1, experts))
    expect("gate_up_weights", gate_up_weights, BF16, (local, hidden, 2 * width))
    expect("down_weights", down_weights, BF16, (local, width, hidden))
    if down_weights[0].nbytes % 128:
        refuse("each expert's weights must fill a multiple of 128 bytes")
    attributes = (top_k, norm_topk_prob, activation, experts_min, experts_max, chunk_size)
    shapes = (hidden_states.shape, gate_weights.shape, down_weights.shape)
    Card.in_use.launch("fused_gate_moe", (gate_correction_bias is None, *attributes), shapes, {})

    x = wide(hidden_states)
    shares = softmax(x @ gate_weights)
    scores = shares if gate_correction_bias is None else shares + gate_correction_bias
    chosen = ranking(comparable(scores), 1)[:, :top_k]
    weights = np.take_along_axis(shares, chosen, 1)
    if norm_topk_prob:
        weights /= weights.sum(axis=1, keepdims=True)
    weights = rounded(weights, BF16)

    result = np.zeros_like(x)
    for expert, (gate_up, down) in enumerate(zip(gate_up_weights, down_weights, strict=True)):
        tokens, places = np.nonzero(chosen == experts_min + expert)
        if len(tokens):
            output = _gated(x[tokens], gate_up, None, down, _ACTIVATIONS[activation])
            result[tokens] += weights[tokens, places, None] * rounded(output, BF16)
    return result.astype(BF16)
