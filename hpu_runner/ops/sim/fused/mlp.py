"""The gated MLP, alone and as a mixture of experts. I: MLP width. E: experts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from hpu_runner.ops.sim.arrays import (
    BF16,
    F32,
    I32,
    Array,
    dot,
    ranking,
    rounded,
    silu,
    softmax,
    wide,
)
from hpu_runner.ops.sim.card import Launch
from hpu_runner.ops.sim.checks import (
    check_index,
    check_tensor_count,
    expect,
    expect_no_scales,
    expect_rank,
    refuse,
)
from hpu_runner.ops.sim.fused.call import Call
from hpu_runner.ops.sim.kernels.reductions import comparable
from hpu_runner.ops.sim.prices import Cost, Work, product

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


def _gated_work(tokens: float, hidden: int, width: int, copies: float = 1) -> list[Work]:
    activation = Work(moved=3 * tokens * width * BF16.itemsize)
    up, down = product(tokens, hidden, 2 * width, copies), product(tokens, width, hidden, copies)
    return [up, activation, down]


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
    tokens = hidden_states.size // hidden

    def cost() -> Cost:
        return Cost(_gated_work(tokens, hidden, width), 3 * tokens * width * BF16.itemsize)

    def compute() -> list[Array]:
        return [_gated(wide(hidden_states), proj_weight, up_weight, down_weight, silu)]

    launch = Launch("fused_mlp", (permuted_weights, up_weight is None), shapes, {}, cost)
    return Call(launch if tokens else None, BF16, [hidden_states.shape], compute)


def fused_mlp_bf16(
    hidden_states: Array, proj_weight: Array, up_weight: Array | None, down_weight: Array
) -> Call:
    return fused_mlp(
        hidden_states, proj_weight, up_weight, down_weight, None, None, None, None, None, False
    )


def _mixing_cost(
    tokens: int, top_k: int, local: int, experts: int, hidden: int, width: int
) -> Cost:
    """For tokens that choose their experts evenly, so that no price depends on a value."""
    routed, chosen = tokens * top_k * local / experts, 1 - (1 - top_k / experts) ** tokens
    workspace = tokens * min(top_k, local) * (3 * width + hidden) * BF16.itemsize
    return Cost(_gated_work(routed, hidden, width, local * chosen), workspace)


def _mixed(
    x: Array,
    chosen: Array,
    weights: Array,
    matrices: Iterable[tuple[Array, Array]],
    activation: str,
) -> Array:
    """The weighted sum of the `chosen` [T, k], which count from the first of `matrices`."""
    result = np.zeros_like(x)
    for expert, (gate_up, down) in enumerate(matrices):
        tokens, places = np.nonzero(chosen == expert)
        if len(tokens):
            output = _gated(x[tokens], gate_up, None, down, _ACTIVATIONS[activation])
            result[tokens] += weights[tokens, places, None] * rounded(output, BF16)
    return result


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
) -> Call:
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
    # Each expert's two matrices are tensors of their own, beside the input, router and result.
    check_tensor_count(2 * local + 3 + (gate_correction_bias is not None))

    def cost() -> Cost:
        tokens = len(hidden_states)
        router = product(tokens, hidden, experts, itemsize=F32.itemsize)
        mixing = _mixing_cost(tokens, top_k, local, experts, hidden, width)
        return Cost([router, *mixing.stages], mixing.workspace)

    def compute() -> list[Array]:
        x = wide(hidden_states)
        shares = softmax(x @ gate_weights)
        scores = shares if gate_correction_bias is None else shares + gate_correction_bias
        chosen = ranking(comparable(scores), 1)[:, :top_k]
        weights = np.take_along_axis(shares, chosen, 1)
        if norm_topk_prob:
            weights /= weights.sum(axis=1, keepdims=True)
        matrices = zip(gate_up_weights, down_weights, strict=True)
        return [_mixed(x, chosen - experts_min, rounded(weights, BF16), matrices, activation)]

    launch = Launch("fused_gate_moe", (gate_correction_bias is None, *attributes), shapes, {}, cost)
    return Call(launch, BF16, [hidden_states.shape], compute)


def mixture_among(count_experts: Callable[[], int]) -> Callable[..., Call]:
    """The vendor's `mixture_of_experts`.

    Its price depends on the share of tokens that other ranks' experts get, which no shape tells.
    So `count_experts` says how many there are on all ranks, or 0 if that is not known.
    """

    def mixture_of_experts(
        hidden_states: Array,
        routing_table: Array,
        router_weights: Array,
        gate_up_weights: Sequence[Array],
        down_weights: Sequence[Array],
        permuted_weights: bool,
        activation: str,
        experts_min: int,
        experts_max: int,
        measurement_mode: bool,
        chunk_size: int,
    ) -> Call:
        """[T, H], with experts and their weights [T, k] -> [T, H], and maxima that stay unset."""
        expect_rank("hidden_states", hidden_states, 2, BF16)
        expect_rank("routing_table", routing_table, 2)
        if permuted_weights or measurement_mode or len(gate_up_weights) != len(down_weights):
            refuse("transposed weights, gates apart from up, and measuring are not simulated")
        if activation not in _ACTIVATIONS:
            refuse(f"what it computes for the activation {activation!r} is unknown")
        local = len(down_weights)
        if not 0 <= experts_min <= experts_max == experts_min + local - 1:
            refuse(f"experts {experts_min} to {experts_max} are not the {local} that it was given")
        (tokens, hidden), width = hidden_states.shape, len(down_weights[0])
        top_k, known = routing_table.shape[1], count_experts()
        expect("routing_table", routing_table, I32, (tokens, top_k))
        expect("router_weights", router_weights, BF16, (tokens, top_k))
        matrices = [*zip(gate_up_weights, down_weights, strict=True)]
        for gate_up, down in matrices:
            expect("gate_up_weights", gate_up, BF16, (hidden, 2 * width))
            expect("down_weights", down, BF16, (width, hidden))
        check_tensor_count(2 * local + 5)  # three more inputs, and both results

        def cost() -> Cost:
            experts = max(known, experts_max + 1, top_k)
            return _mixing_cost(tokens, top_k, local, experts, hidden, width)

        def compute() -> list[Array]:
            check_index("routing_table", routing_table, known or np.iinfo(I32).max)
            chosen = routing_table - experts_min
            return [_mixed(wide(hidden_states), chosen, wide(router_weights), matrices, activation)]

        attributes = (activation, experts_min, experts_max, chunk_size)
        shapes = (hidden_states.shape, routing_table.shape, down_weights[0].shape)
        launch = Launch("mixture_of_experts", attributes, shapes, {}, cost)
        return Call(launch, BF16, [hidden_states.shape], compute, unset=[(F32, [local])])

    return mixture_of_experts
