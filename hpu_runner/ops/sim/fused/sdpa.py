"""Attention under a mask, and the output projection."""

from __future__ import annotations

import numpy as np

from hpu_runner.ops.sim.arrays import BF16, F8, F16, F32, Array, dot, rounded, softmax, wide
from hpu_runner.ops.sim.card import Launch
from hpu_runner.ops.sim.checks import expect, expect_rank, refuse
from hpu_runner.ops.sim.figures import MASK_PLANE_LIMIT
from hpu_runner.ops.sim.fused import fp8
from hpu_runner.ops.sim.fused.call import Call
from hpu_runner.ops.sim.prices import Cost, Work, product

_QUERIES_AT_ONCE = 128


def fused_sdpa_proj(
    query_states: Array,
    key_value_states: Array,
    attn_mask: Array | None,
    valid_seq_len: Array | None,
    linear_weights: Array,
    d_scale_q: Array | None,
    d_scale_k: Array | None,
    d_scale_v: Array | None,
    q_scale_s: Array | None,
    q_scale_o: Array | None,
    d_scale_s: Array | None,
    linear_in_scale: Array | None,
    weight_scale: Array | None,
    scaling_factor: float,
    causal: bool,
    softmax_mode: int,
) -> Call:
    """[B, S, Nq, D] and [2, B, K, Nk, D] -> [B * S, H]"""
    expect_rank("query_states", query_states, 4, BF16, F16, F8)
    expect_rank("key_value_states", key_value_states, 5)
    expect_rank("linear_weights", linear_weights, 2)
    narrow = fp8.group(
        d_scale_q=d_scale_q, d_scale_k=d_scale_k, d_scale_v=d_scale_v,
        q_scale_s=q_scale_s, d_scale_s=d_scale_s,
    )  # fmt: skip
    attended_scale = fp8.group(q_scale_o=q_scale_o)
    outward = fp8.group(linear_in_scale=linear_in_scale, weight_scale=weight_scale)
    if bool(narrow) != (query_states.dtype == F8) or (attended_scale and not narrow):
        refuse("FP8 queries and the scales of attention go together")
    if narrow and not outward:
        refuse("it takes its last two scales to be the projection's, so that must be FP8 too")
    if outward and query_states.dtype == F16:
        refuse("with float16 it drops the scales")
    dtype, (rows, length, heads, head_dim) = (
        BF16 if narrow else query_states.dtype,
        query_states.shape,
    )
    keys, kv_heads, hidden = *key_value_states.shape[2:4], linear_weights.shape[1]
    expect(
        "key_value_states",
        key_value_states,
        query_states.dtype,
        (2, rows, keys, kv_heads, head_dim),
    )
    expect("linear_weights", linear_weights, F8 if outward else dtype, (heads * head_dim, hidden))
    if heads % kv_heads:
        refuse(f"{heads} query heads cannot share {kv_heads} KV heads")
    if valid_seq_len is not None:
        refuse("with valid_seq_len it returns uninitialised memory")
    if softmax_mode:
        refuse(f"softmax_mode {softmax_mode} is unknown")
    if causal:  # any mask is ignored
        if keys != length:
            refuse("where the causal diagonal lies is unknown unless keys and queries are as many")
    elif attn_mask is None:
        refuse("it needs attn_mask unless it is causal")
    else:
        head_axes = (1,) if heads == kv_heads else (1, 1)
        expect("attn_mask", attn_mask, dtype, (rows, *head_axes, length, keys))

    pairs = rows * length * keys
    mask_plane = 0 if causal else length * keys * dtype.itemsize

    def cost() -> Cost:
        moved = 2 * query_states.nbytes + key_value_states.nbytes + rows * mask_plane
        scores = pairs * heads
        attention = Work(
            4 * scores * head_dim, moved, scores=scores, causal=causal, fp8=bool(narrow)
        )
        stages = [
            attention,
            product(rows * length, heads * head_dim, hidden, itemsize=linear_weights.itemsize),
        ]
        return Cost(stages, query_states.nbytes, pairs // 2 if causal else pairs, mask_plane)

    def compute() -> list[Array]:
        if mask_plane >= MASK_PLANE_LIMIT:
            return [np.full((rows * length, hidden), np.nan, dtype)]
        if causal or attn_mask is None:
            masks = np.triu(np.full((rows, length, keys), -np.inf, F32), 1).astype(dtype)
        else:
            masks = attn_mask.reshape(rows, length, keys)
        attended = [
            _attend(query_states[row], key_value_states[:, row], masks[row], scaling_factor, narrow)
            for row in range(rows)
        ]
        joined = np.concatenate(attended)
        if attended_scale:  # attention's result is FP8 already, so the projection has two descales
            codes = wide(fp8.converted(joined, attended_scale[0]))
            return [dot(codes, linear_weights) * wide(outward[0]) * wide(outward[1])]
        return [fp8.scaled_dot(rounded(joined, dtype), linear_weights, outward)]

    launch = Launch(
        "fused_sdpa_proj",
        (
            dtype,
            np.float32(scaling_factor),
            causal,
            bool(narrow),
            bool(attended_scale),
            bool(outward),
        ),
        (query_states.shape, key_value_states.shape, (rows * length, hidden)),
        {"the dtypes of the scales": fp8.dtypes_of(narrow, attended_scale, outward)},
        cost,
    )
    return Call(launch, dtype, [(rows * length, hidden)], compute)


def fused_sdpa_proj_t(
    query_states: Array,
    key_value_states: Array,
    attn_mask: Array | None,
    valid_seq_len: Array | None,
    linear_weights: Array,
    scaling_factor: float,
    causal: bool,
    softmax_mode: int,
) -> Call:
    return fused_sdpa_proj(
        query_states, key_value_states, attn_mask, valid_seq_len, linear_weights,
        None, None, None, None, None, None, None, None, scaling_factor, causal, softmax_mode,
    )  # fmt: skip


def _attend(
    queries: Array, keys_values: Array, mask: Array, scale: float, narrow: fp8.Group
) -> Array:
    """[S, Nq, D], [2, K, Nk, D], [S, K] -> float32 [S, Nq * D]"""
    is_open = mask.view(np.uint16) != np.array(-np.inf, mask.dtype).view(np.uint16)
    if not is_open.any(axis=1).all():
        refuse("a query has every key masked, and its result is unknown")
    # A masked key counts for exactly nothing unless it makes a NaN, so most can be left out.
    can_skip = _is_moderate(queries) and _is_moderate(keys_values)
    kv_heads, head_dim = keys_values.shape[2:]
    if narrow:
        query_descale, key_descale, value_descale, multiplier, descale = map(wide, narrow)
        scale *= float(query_descale[0] * key_descale[0])
    results = []
    for start in range(0, len(queries), _QUERIES_AT_ONCE):
        some = slice(start, start + _QUERIES_AT_ONCE)
        seen = np.flatnonzero(is_open[some].any(axis=0) | (not can_skip))
        keys, values = wide(keys_values.take(seen, 1)).transpose(0, 2, 1, 3)[:, :, None]
        grouped = wide(queries[some]).reshape(len(queries[some]), kv_heads, -1, head_dim)
        scores = grouped.transpose(1, 2, 0, 3) @ keys.swapaxes(-1, -2)
        scores *= np.float32(scale)
        scores += wide(mask[some].take(seen, 1))
        shares = softmax(scores)
        if narrow:
            shares = wide(fp8.converted(shares, multiplier)) * (descale * value_descale)
        results.append((shares @ values).transpose(2, 0, 1, 3))
    return np.concatenate(results).reshape(len(queries), -1)


def _is_moderate(x: Array) -> bool:
    """Finite, and so small that no sum of products can overflow."""
    if x.dtype == F8:
        return bool(np.isfinite(wide(x)).all())
    limit = np.array(2.0**50 if x.dtype == BF16 else np.finfo(np.float16).max, x.dtype)
    return bool((x.view(np.uint16) & 0x7FFF).max() <= limit.view(np.uint16))
