"""Mixtures of gated MLPs. T: tokens. I: an expert's width. E: experts. k: `top_k`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hpu_runner.ops.sim.arrays import (
    BF16,
    F8,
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
from hpu_runner.ops.sim.checks import check_index, check_tensor_count, expect, expect_rank, refuse
from hpu_runner.ops.sim.fused import fp8
from hpu_runner.ops.sim.fused.call import Call
from hpu_runner.ops.sim.fused.mlp import gated, gated_work
from hpu_runner.ops.sim.kernels.reductions import comparable
from hpu_runner.ops.sim.prices import Cost, product

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": silu,
    "relu": lambda x: np.maximum(x, 0),
}
_Each = Sequence[Array] | Array  # a tensor for each expert: a list, or a stack


class _Experts(NamedTuple):
    """The experts of one launch, `first` to `last`. In FP8 they have descales."""

    first: int
    last: int
    activation: str
    gate_up: _Each  # [H, 2 * I]
    down: _Each  # [I, H]
    inner_scales: _Each | None = None  # [1]; without these, FP8 experts find their own
    gate_up_scales: _Each | None = None  # [2 * I] or [1]
    down_scales: _Each | None = None  # [H] or [1]

    def check(self, hidden: int, other_tensors: int) -> None:
        if self.activation not in _ACTIVATIONS:
            refuse(f"what it computes for the activation {self.activation!r} is unknown")
        given, count = [each for each in self[3:] if each is not None], self.last - self.first + 1
        if self.first < 0 or count < 1 or any(len(each) != count for each in given):
            held = len(self.down)
            refuse(f"experts {self.first} to {self.last} are not the {held} that it was given")
        width, dtype = len(self.down[0]), BF16 if self.down_scales is None else F8
        for name, each, kind, shapes in (
            ("gate_up_weights", self.gate_up, dtype, [(hidden, 2 * width)]),
            ("down_weights", self.down, dtype, [(width, hidden)]),
            ("intermediate_hidden_states_scales", self.inner_scales, BF16, [(1,)]),
            ("gate_up_weights_scales", self.gate_up_scales, BF16, [(2 * width,), (1,)]),
            ("down_weights_scales", self.down_scales, BF16, [(hidden,), (1,)]),
        ):
            for tensor in () if each is None else each:
                expect(name, tensor, kind, *shapes)
        check_tensor_count(count * len(given) + other_tensors)

    @property
    def key(self) -> tuple[object, ...]:
        return (*self[:3], *(None if each is None else each[0].shape for each in self[3:]))

    def cost(self, tokens: int, top_k: int, experts: int) -> Cost:
        """For tokens that choose their experts evenly, so that no price depends on a value."""
        local, (width, hidden) = len(self.down), self.down[0].shape
        routed, chosen = tokens * top_k * local / experts, 1 - (1 - top_k / experts) ** tokens
        workspace = tokens * min(top_k, local) * (3 * width + hidden) * BF16.itemsize
        return Cost(gated_work(routed, self.down[0], local * chosen), workspace)

    def mix(self, x: Array, chosen: Array, weights: Array) -> Array:
        """float32 [T, H] -> the weighted sum of the `chosen` [T, k]."""
        result = np.zeros_like(x)
        for at in range(len(self.down)):
            tokens, places = np.nonzero(chosen == self.first + at)
            if len(tokens):
                output = rounded(self._mlp(at, x[tokens]), BF16)
                result[tokens] += weights[tokens, places, None] * output
        return result

    def _mlp(self, at: int, x: Array) -> Array:
        projected, activation = dot(x, self.gate_up[at]), _ACTIVATIONS[self.activation]
        if self.gate_up_scales is None or self.down_scales is None:
            return dot(gated(projected, activation), self.down[at])
        inner = gated(projected * wide(self.gate_up_scales[at]), activation)
        descale = fp8.descale_of(inner) if self.inner_scales is None else self.inner_scales[at]
        return fp8.scaled_dot(inner, self.down[at], (1 / wide(descale), self.down_scales[at]))


def _gate_moe(
    x: Array,
    router: Array,
    bias: Array | None,
    input_scale: fp8.Group,
    held: _Experts,
    top_k: int,
    normalize: bool,
    permuted_weights: bool,
    chunk_size: int,
) -> Call:
    expect_rank("hidden_states", x, 2, BF16)
    expect_rank("gate_weights", router, 2)
    if permuted_weights:
        refuse("it tells packed weights by their shape, which transposed ones do not have")
    (tokens, hidden), experts = x.shape, router.shape[1]
    if not (held.last < experts and 1 <= top_k <= experts):
        refuse(f"top {top_k} and experts {held.first} to {held.last} do not fit in {experts}")
    expect("gate_weights", router, F32, (hidden, experts))
    expect("gate_correction_bias", bias, F32, (1, experts))
    held.check(hidden, 3 + (bias is not None) + len(input_scale))  # with x, router and result

    def cost() -> Cost:
        routing = product(tokens, hidden, experts, itemsize=F32.itemsize)
        mixing = held.cost(tokens, top_k, experts)
        return Cost([routing, *mixing.stages], mixing.workspace)

    def compute() -> list[Array]:
        values = wide(x)
        shares = softmax(values @ router)
        chosen = ranking(comparable(shares if bias is None else shares + bias), 1)[:, :top_k]
        weights = np.take_along_axis(shares, chosen, 1)
        if normalize:
            weights /= weights.sum(axis=1, keepdims=True)
        if held.down_scales is not None:
            (multiplier,) = input_scale or (1 / wide(fp8.descale_of(x)),)
            values = fp8.through_fp8(x, multiplier)
        return [held.mix(values, chosen, rounded(weights, BF16))]

    key = (bias is None, bool(input_scale), top_k, normalize, chunk_size, held.key)
    launch = Launch("fused_gate_moe", key, (x.shape, router.shape, held.down[0].shape), {}, cost)
    return Call(launch, BF16, [x.shape], compute)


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
    _check_stacks(gate_up_weights=gate_up_weights, down_weights=down_weights)
    held = _Experts(experts_min, experts_max, activation, gate_up_weights, down_weights)
    return _gate_moe(
        hidden_states, gate_weights, gate_correction_bias, (), held,
        top_k, norm_topk_prob, permuted_weights, chunk_size,
    )  # fmt: skip


def fused_gate_moe_fp8(
    hidden_states: Array,
    gate_weights: Array,
    gate_correction_bias: Array | None,
    gate_up_weights: Array,
    down_weights: Array,
    hidden_states_scales: Array | None,
    intermediate_hidden_states_scales: Array | None,
    gate_up_weights_scales: Array,
    down_weights_scales: Array,
    top_k: int,
    norm_topk_prob: bool,
    permuted_weights: bool,
    activation: str,
    experts_min: int,
    experts_max: int,
    chunk_size: int,
) -> Call:
    """The input has a multiplier, and the rest have descales. It finds any that is None."""
    _check_stacks(
        gate_up_weights=gate_up_weights,
        down_weights=down_weights,
        intermediate_hidden_states_scales=intermediate_hidden_states_scales,
        gate_up_weights_scales=gate_up_weights_scales,
        down_weights_scales=down_weights_scales,
    )
    stacks = (intermediate_hidden_states_scales, gate_up_weights_scales, down_weights_scales)
    # A lone scale is padded, as [E, 1, n].
    scales = [x if x is None or x.shape[1:-1] != (1,) else x[:, 0, :1] for x in stacks]
    held = _Experts(experts_min, experts_max, activation, gate_up_weights, down_weights, *scales)
    input_scale = fp8.group((BF16,), hidden_states_scales=hidden_states_scales)
    return _gate_moe(
        hidden_states, gate_weights, gate_correction_bias, input_scale, held,
        top_k, norm_topk_prob, permuted_weights, chunk_size,
    )  # fmt: skip


def _check_stacks(**stacks: Array | None) -> None:
    for name, stack in stacks.items():
        if stack is not None and (stack.ndim < 2 or stack[:1].nbytes % 128):
            refuse(f"each expert's part of {name} must fill a multiple of 128 bytes")


def _mixture(
    x: Array,
    descale: fp8.Group,
    chosen: Array,
    weights: Array,
    held: _Experts,
    chunk_size: int,
    known: int,
) -> Call:
    expect_rank("hidden_states", x, 2, F8 if descale else BF16)
    expect_rank("routing_table", chosen, 2)
    (tokens, hidden), top_k = x.shape, chosen.shape[1]
    expect("routing_table", chosen, I32, (tokens, top_k))
    expect("router_weights", weights, BF16, (tokens, top_k))
    held.check(hidden, 5)  # three more inputs, the result, and the maxima or the descale

    def cost() -> Cost:
        return held.cost(tokens, top_k, max(known, held.last + 1, top_k))

    def compute() -> list[Array]:
        check_index("routing_table", chosen, known or np.iinfo(I32).max)
        values = wide(x) * wide(descale[0]) if descale else wide(x)
        return [held.mix(values, chosen, wide(weights))]

    shapes = (x.shape, chosen.shape, held.down[0].shape)
    launch = Launch("mixture_of_experts", (chunk_size, held.key), shapes, {}, cost)
    return Call(launch, BF16, [x.shape], compute)


def mixtures_among(count_experts: Callable[[], int]) -> list[Callable[..., Call]]:
    """The vendor's ops for experts that the caller has routed to.

    Their price depends on the share of tokens that other ranks' experts get, which no shape tells.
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
        if permuted_weights or measurement_mode or len(gate_up_weights) != len(down_weights):
            refuse("transposed weights, gates apart from up, and measuring are not simulated")
        held = _Experts(experts_min, experts_max, activation, gate_up_weights, down_weights)
        routing = (routing_table, router_weights)
        call = _mixture(hidden_states, (), *routing, held, chunk_size, count_experts())
        return call._replace(unset=[(F32, [len(down_weights)])])

    def mixture_of_experts_fp8(
        hidden_states: Array,
        routing_table: Array,
        router_weights: Array,
        gate_up_weights: Sequence[Array],
        down_weights: Sequence[Array],
        hidden_states_scales: Array,
        intermediate_hidden_states_scales: Sequence[Array] | None,
        gate_up_weights_scales: Sequence[Array],
        down_weights_scales: Sequence[Array],
        permuted_weights: bool,
        activation: str,
        experts_min: int,
        experts_max: int,
        dynamic_scale: bool,
        chunk_size: int,
    ) -> Call:
        """FP8 [T, H] -> [T, H]. Every scale is a descale."""
        if permuted_weights or len(gate_up_weights) != len(down_weights):
            refuse("transposed weights, and gates apart from up, are not simulated")
        if dynamic_scale != (intermediate_hidden_states_scales is None):
            refuse("it needs either dynamic_scale or intermediate_hidden_states_scales")
        held = _Experts(
            experts_min, experts_max, activation, gate_up_weights, down_weights,
            intermediate_hidden_states_scales, gate_up_weights_scales, down_weights_scales,
        )  # fmt: skip
        descale = fp8.group((BF16,), hidden_states_scales=hidden_states_scales)
        routing = (routing_table, router_weights)
        return _mixture(hidden_states, descale, *routing, held, chunk_size, count_experts())

    return [mixture_of_experts, mixture_of_experts_fp8]
