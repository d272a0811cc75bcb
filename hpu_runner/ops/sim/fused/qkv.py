"""Project tokens to queries, keys and values, and write those to a cache."""

from __future__ import annotations

import numpy as np

from hpu_runner.ops.sim.arrays import BF16, F8, F16, FLOATS, I8, U8, Array, rms_norm, rounded, wide
from hpu_runner.ops.sim.card import Card, Launch
from hpu_runner.ops.sim.checks import check_index, expect, expect_rank, refuse
from hpu_runner.ops.sim.fused import fp8
from hpu_runner.ops.sim.fused.call import Call
from hpu_runner.ops.sim.prices import Cost, Work, product


def check_projection(
    src: Array,
    weights: Array,
    biases: Array | None,
    norms: tuple[Array, Array] | None,
    head_dim: int,
    num_head: int,
    transpose: bool,
    scales: fp8.Group,
) -> int:
    """-> the number of KV heads"""
    expect_rank("qkv_weights", weights, 2)
    width = weights.shape[0 if transpose else 1]
    kv_heads, spare = divmod(width - num_head * head_dim, 2 * head_dim)
    if spare or kv_heads < 1 or num_head % kv_heads or head_dim % 2:
        refuse(f"{width} outputs are not {num_head} heads of {head_dim} with their keys and values")
    dtype = F8 if scales else src.dtype
    expect("qkv_weights", weights, dtype, (src.shape[1], width)[:: -1 if transpose else 1])
    expect("qkv_biases", biases, src.dtype, (width,))
    for norm in norms or ():
        expect("a norm's weights", norm, src.dtype, (head_dim,))
    return int(kv_heads)


def projection_cost(src: Array, weights: Array) -> Cost:
    """The product, then one pass over its result to norm and rotate it."""
    (tokens, hidden), width = src.shape, weights.size // src.shape[1]
    projected = tokens * width * src.itemsize
    multiplying = product(tokens, hidden, width, itemsize=weights.itemsize)
    return Cost([multiplying, Work(moved=2 * projected)], projected)


def project_and_rotate(
    src: Array,
    weights: Array,
    biases: Array | None,
    rotation: Array,
    norms: tuple[Array, Array] | None,
    head_dim: int,
    num_head: int,
    transpose: bool,
    neox: bool,
    epsilon: float,
    scales: fp8.Group,
) -> tuple[Array, Array, Array]:
    """[T, H] and [2, T, 1, D] -> float32 queries [T, Nq, D], keys and values [T, Nk, D]."""
    dtype = src.dtype
    kv_heads = (weights.size // src.shape[1] // head_dim - num_head) // 2
    projected = rounded(fp8.scaled_dot(wide(src), weights, scales, transposed=transpose), dtype)
    if biases is not None:
        projected = rounded(projected + wide(biases), dtype)
    heads = projected.reshape(len(src), -1, head_dim)
    both, values = heads[:, :-kv_heads], heads[:, -kv_heads:]
    if norms:
        for norm, part in zip(norms, (both[:, :num_head], both[:, num_head:]), strict=True):
            part[...] = rounded(rms_norm(part, norm, epsilon), dtype)

    half = head_dim // 2
    first, second = (np.s_[:half], np.s_[half:]) if neox else (np.s_[::2], np.s_[1::2])
    turned = np.empty_like(both)
    turned[..., first], turned[..., second] = -both[..., second], both[..., first]
    cos, sin = wide(rotation)
    both = rounded(both * cos + turned * sin, dtype)
    return both[:, :num_head], both[:, num_head:], values


def fused_qkv_rope(
    src: Array,
    qkv_weights: Array,
    qkv_biases: Array | None,
    rotary_embs: Array,
    scale_input: Array | None,
    scale_weight: Array | None,
    scale_q: Array | None,
    scale_k: Array | None,
    scale_v: Array | None,
    q_rmsnorm_weights: Array | None,
    k_rmsnorm_weights: Array | None,
    head_dim: int,
    num_head: int,
    total_batch: int,
    transpose: bool,
    use_neox_style: bool,
    epsilon: float,
) -> Call:
    """[B * S, H] -> [B, S, Nq, D] and [2, B, S, Nk, D]"""
    expect_rank("src", src, 2, BF16, F16)
    if total_batch < 1 or len(src) % total_batch:
        refuse(f"{len(src)} tokens are not {total_batch} equal rows")
    if (q_rmsnorm_weights is None) != (k_rmsnorm_weights is None):
        refuse("it needs both norm weights or neither")
    norms = None
    if q_rmsnorm_weights is not None and k_rmsnorm_weights is not None:
        norms = (q_rmsnorm_weights, k_rmsnorm_weights)
    rows = (total_batch, len(src) // total_batch)
    per_token = (2, *rows, 1, head_dim)
    expect("rotary_embs", rotary_embs, src.dtype, per_token, (2, 1, *per_token[2:]))
    scales = fp8.group(scale_input=scale_input, scale_weight=scale_weight)
    narrowing = fp8.group(scale_q=scale_q, scale_k=scale_k, scale_v=scale_v)
    if narrowing and not scales:
        refuse("its results can be FP8 only if its weights are")
    kv_heads = check_projection(
        src, qkv_weights, qkv_biases, norms, head_dim, num_head, transpose, scales
    )

    def compute() -> list[Array]:
        rotation = np.broadcast_to(rotary_embs, per_token).reshape(2, -1, 1, head_dim)
        queries, keys, values = project_and_rotate(
            src, qkv_weights, qkv_biases, rotation, norms,
            head_dim, num_head, transpose, use_neox_style, epsilon, scales,
        )  # fmt: skip
        if narrowing:
            queries, keys, values = map(fp8.converted, (queries, keys, values), narrowing)
        return [queries, np.stack([keys, values])]

    launch = Launch(
        "fused_qkv_rope",
        (src.dtype, qkv_biases is None, norms is None, bool(scales), bool(narrowing)),
        (rows, src.shape[1:], qkv_weights.shape),
        {
            "head_dim": head_dim,
            "num_head": num_head,
            "transpose": transpose,
            "use_neox_style": use_neox_style,
            "epsilon": epsilon if norms else None,
            "the shape of rotary_embs": rotary_embs.shape,
            "the dtypes of the scales": fp8.dtypes_of(scales, narrowing),
        },
        lambda: projection_cost(src, qkv_weights),
    )
    shapes = [(*rows, num_head, head_dim), (2, *rows, kv_heads, head_dim)]
    return Call(launch, F8 if narrowing else src.dtype, shapes, compute)


def fused_qkv_rope_bf16(
    src: Array,
    qkv_weights: Array,
    qkv_biases: Array | None,
    rotary_embs: Array,
    q_norm_weights: Array | None,
    k_norm_weights: Array | None,
    head_dim: int,
    num_head: int,
    total_batch: int,
    transpose: bool,
    use_neox_style: bool,
    epsilon: float,
) -> Call:
    return fused_qkv_rope(
        src, qkv_weights, qkv_biases, rotary_embs, None, None, None, None, None,
        q_norm_weights, k_norm_weights,
        head_dim, num_head, total_batch, transpose, use_neox_style, epsilon,
    )  # fmt: skip


def index_copy_(input: Array, index: Array, source: Array, dim: int) -> Call:
    if input.dtype not in (*FLOATS, F8, U8, I8):
        refuse(f"it does not copy {input.dtype}")
    if not 0 <= dim < input.ndim:
        refuse(f"dim must be from 0 to {input.ndim - 1}, not {dim}")
    expect_rank("index", index, 1)
    expect("source", source, input.dtype, (*input.shape[:dim], len(index), *input.shape[dim + 1 :]))

    def compute() -> list[Array]:
        check_index("index", index, input.shape[dim])
        Card.in_use.check_writes(input, index, input.strides[dim] // input.itemsize)
        input[(slice(None),) * dim + (index,)] = source
        return []

    shapes = (input.shape, index.shape, source.shape)
    frozen = {"the dtype of index": index.dtype, "shapes": shapes}
    cost = Cost([Work(moved=2 * source.nbytes + index.nbytes)])
    launch = Launch("index_copy_", (input.dtype, dim), shapes, frozen, lambda: cost)
    return Call(launch, input.dtype, [], compute)
