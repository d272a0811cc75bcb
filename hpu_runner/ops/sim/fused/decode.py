"""Attention for one new token a row, over a flat list of cache blocks."""

from __future__ import annotations

import numpy as np

from hpu_runner.ops.sim.arrays import BF16, F8, F16, F32, I64, Array, dot, rounded, wide
from hpu_runner.ops.sim.card import Card, Launch
from hpu_runner.ops.sim.checks import check_index, expect, expect_rank, refuse
from hpu_runner.ops.sim.fused import fp8
from hpu_runner.ops.sim.fused.call import Call
from hpu_runner.ops.sim.fused.qkv import check_projection, project_and_rotate, projection_cost
from hpu_runner.ops.sim.prices import Cost, Work, product


def fused_block_attention(
    src: Array,
    rotary_embs: Array,
    key_cache: Array,
    value_cache: Array,
    block_groups: Array,
    block_list: Array,
    block_mapping: Array,
    block_bias: Array,
    block_indices: Array,
    block_offsets: Array,
    qkv_weights: Array,
    qkv_biases: Array | None,
    linear_weights: Array,
    q_norm_weights: Array | None,
    k_norm_weights: Array | None,
    src_scale: Array | None,
    qkv_weights_scale: Array | None,
    q_scale: Array | None,
    k_scale: Array | None,
    a_scale: Array | None,
    v_scale: Array | None,
    o_linear_scale_x: Array | None,
    o_linear_scale_y: Array | None,
    head_dim: int,
    num_head: int,
    scaling_factor: float,
    transpose: bool,
    use_neox_style: bool,
    epsilon: float,
) -> Call:
    """[B, H] -> [B, H]. Writes each row's key and value to the caches before it reads them."""
    inward = fp8.group(src_scale=src_scale, qkv_weights_scale=qkv_weights_scale)
    cached = fp8.group(q_scale=q_scale, k_scale=k_scale, a_scale=a_scale, v_scale=v_scale)
    fp8.group((F32,), k_scale=k_scale, v_scale=v_scale)  # it inverts these as float32
    outward = fp8.group(o_linear_scale_x=o_linear_scale_x, o_linear_scale_y=o_linear_scale_y)
    if inward and transpose:
        refuse("it has no FP8 product with transposed weights")
    _expect_bfloat16("src", src, 2)
    expect("rotary_embs", rotary_embs, BF16, (2, len(src), 1, head_dim))
    norms = None  # one without the other is ignored
    if q_norm_weights is not None and k_norm_weights is not None:
        norms = (q_norm_weights, k_norm_weights)
    kv_heads = check_projection(
        src, qkv_weights, qkv_biases, norms, head_dim, num_head, transpose, inward
    )
    reading = (key_cache, value_cache, block_groups, block_list, block_mapping, block_bias)
    queries_shape = (len(src), num_head, head_dim)
    _check_reading(queries_shape, *reading, linear_weights, cached, outward)
    blocks, block_size = key_cache.shape[:2]
    expect("key_cache", key_cache, key_cache.dtype, (blocks, block_size, kv_heads, head_dim))
    expect("block_indices", block_indices, block_indices.dtype, (len(src),))
    expect("block_offsets", block_offsets, block_indices.dtype, (len(src),))

    def cost() -> Cost:
        projecting = projection_cost(src, qkv_weights)
        attending = _reading_cost(queries_shape, key_cache, len(block_list), linear_weights)
        return attending._replace(stages=[*projecting.stages, *attending.stages])

    def compute() -> list[Array]:
        check_index("block_indices", block_indices, blocks)
        check_index("block_offsets", block_offsets, block_size)
        cache_slots = block_indices.astype(I64) * block_size + block_offsets
        Card.in_use.check_writes(key_cache, cache_slots, kv_heads * head_dim)
        queries, keys, values = project_and_rotate(
            src, qkv_weights, qkv_biases, rotary_embs, norms,
            head_dim, num_head, transpose, use_neox_style, epsilon, inward,
        )  # fmt: skip
        if cached:
            keys, values = fp8.converted(keys, cached[1]), fp8.converted(values, cached[3])
        key_cache[block_indices, block_offsets] = keys
        value_cache[block_indices, block_offsets] = values
        return [
            fp8.scaled_dot(
                _attend(queries, *reading, scaling_factor, cached), linear_weights, outward
            )
        ]

    launch = Launch(
        "fused_block_attention",
        (qkv_biases is None, norms is None, num_head == kv_heads),
        (src.shape, rotary_embs.shape, key_cache.shape, value_cache.shape, block_groups.shape),
        {
            "num_head": num_head,
            "scaling_factor": float(np.float32(scaling_factor)),
            "transpose": transpose,
            "use_neox_style": use_neox_style,
            "epsilon": epsilon if norms else None,
            "the shapes of the weights": (qkv_weights.shape, linear_weights.shape),
            "index dtypes": (block_groups.dtype, block_list.dtype, block_indices.dtype),
            "the FP8 modes": fp8.dtypes_of(inward, cached, outward),
        },
        cost,
    )
    return Call(launch, BF16, [(len(src), linear_weights.shape[1])], compute)


def fused_flatpa_proj(
    query: Array,
    key_cache: Array,
    value_cache: Array,
    block_groups: Array,
    block_list: Array,
    block_mapping: Array,
    block_bias: Array,
    linear_weights: Array,
    scaling_factor: float,
) -> Call:
    """[B, 1, Nq, D] -> [B, 1, H]"""
    _expect_bfloat16("query", query, 4)
    expect("query", query, BF16, (len(query), 1, *query.shape[2:]))
    queries = query[:, 0]
    reading = (key_cache, value_cache, block_groups, block_list, block_mapping, block_bias)
    _check_reading(queries.shape, *reading, linear_weights)

    def compute() -> list[Array]:
        return [dot(_attend(wide(queries), *reading, scaling_factor), linear_weights)]

    launch = Launch(
        "fused_flatpa_proj",
        (),
        [x.shape for x in (query, *reading, linear_weights)],
        {
            "scaling_factor": float(np.float32(scaling_factor)),
            "index dtypes": (block_groups.dtype, block_list.dtype),
        },
        lambda: _reading_cost(queries.shape, key_cache, len(block_list), linear_weights),
    )
    return Call(launch, BF16, [(len(query), 1, linear_weights.shape[1])], compute)


def _reading_cost(queries: tuple[int, ...], keys: Array, entries: int, output: Array) -> Cost:
    """Every entry of the list costs the same, padding included."""
    (rows, heads, head_dim), pairs = queries, entries * keys.shape[1]
    gathered = 2 * entries * keys[0].nbytes
    mapping = product(entries, rows, heads * head_dim)  # from rows to entries, and later back
    attention = Work(
        4 * pairs * heads * head_dim,
        block_bytes=gathered,
        scores=pairs * heads,
        fp8=keys.dtype == F8,
    )
    projection = product(rows, len(output), output.shape[1], itemsize=output.itemsize)
    return Cost([mapping, attention, mapping, projection], gathered, pairs)


def _expect_bfloat16(name: str, x: Array, rank: int) -> None:
    if x.dtype == F16:
        refuse("its graph holds a bfloat16 constant, and whether float16 compiles is unknown")
    expect_rank(name, x, rank, BF16)


def _check_reading(
    queries: tuple[int, ...],
    keys: Array,
    values: Array,
    groups: Array,
    blocks: Array,
    mapping: Array,
    bias: Array,
    linear_weights: Array,
    cached: fp8.Group = (),
    outward: fp8.Group = (),
) -> None:
    rows, heads, head_dim = queries
    expect_rank("key_cache", keys, 4)
    expect_rank("block_list", blocks, 1)
    expect_rank("linear_weights", linear_weights, 2)
    if heads % keys.shape[2]:
        refuse(f"{heads} query heads cannot share {keys.shape[2]} KV heads")
    expect("key_cache", keys, F8 if cached else BF16, (*keys.shape[:3], head_dim))
    expect("value_cache", values, keys.dtype, keys.shape)
    expect("block_groups", groups, groups.dtype, blocks.shape)
    expect("block_mapping", mapping, BF16, (len(blocks), rows))
    expect("block_bias", bias, BF16, (len(blocks), keys.shape[1]))
    expect(
        "linear_weights",
        linear_weights,
        F8 if outward else BF16,
        (heads * head_dim, linear_weights.shape[1]),
    )


def _attend(
    queries: Array,
    keys: Array,
    values: Array,
    groups: Array,
    blocks: Array,
    mapping: Array,
    bias: Array,
    scale: float,
    cached: fp8.Group = (),
) -> Array:
    """float32 [B, Nq, D] -> [B, Nq * D]. Rows and entries meet through products with the
    mapping, as on the card, so one entry's NaN reaches every row."""

    def node(x: Array) -> Array:
        return rounded(x, BF16)

    def times(x: Array, read: Array, scales: fp8.Group) -> Array:
        """With an FP8 cache, `scales` are the multipliers of both."""
        return node(fp8.through_fp8(x, scales[0]) @ read / scales[1] if scales else x @ read)

    check_index("block_list", blocks, len(keys))
    check_index("block_groups", groups, len(queries) + 1)
    mapping, bias = wide(mapping), wide(bias)
    # An entry of no row that repeats the one before it changes nothing. Most padding is such.
    unmapped = np.count_nonzero(mapping, axis=1) == 0
    needed = np.ones(len(blocks), bool)
    needed[1:] = ~(unmapped[1:] & unmapped[:-1]) | (bias[1:] != bias[:-1]).any(axis=1)
    needed[1:] |= (blocks[1:] != blocks[:-1]) | (groups[1:] != groups[:-1])
    groups, blocks, mapping, bias = groups[needed], blocks[needed], mapping[needed], bias[needed]

    rows, entries, (kv_heads, head_dim) = len(queries), len(blocks), keys.shape[2:]
    scaled = node(queries * node(np.array(scale, F32))).reshape(rows, -1)
    mapped = node(mapping @ scaled).reshape(entries, kv_heads, -1, head_dim)
    scores = times(mapped, wide(keys[blocks]).transpose(0, 2, 3, 1), cached[:2])
    scores = node(scores + bias[:, None, None])  # [N, Nk, Nq / Nk, Z]
    block_max = scores.max(axis=-1, keepdims=True)
    weights = node(np.exp(node(scores - block_max)))
    weighted = times(weights, wide(values[blocks]).transpose(0, 2, 1, 3), cached[2:])

    group_max = np.full((rows + 1, *block_max.shape[1:]), -np.inf, F32)
    np.maximum.at(group_max, groups, block_max)
    adjustment = node(np.exp(node(block_max - group_max[groups])))
    sums = node(node(weights.sum(axis=-1, keepdims=True)) * adjustment)
    group_sums = node(mapping @ node(mapping.T @ sums.reshape(entries, -1))).reshape(sums.shape)
    rescaled = node(node(adjustment / np.maximum(group_sums, sums)) * weighted)
    return node(mapping.T @ rescaled.reshape(entries, -1))
