"""The vendor's fused ops, against textbook formulas in float64."""

import numpy as np
import paddle
import pytest

from hpu_runner.errors import DeviceError
from hpu_runner.ops.sim.card import CacheExtent
from tests.support.card_tensors import BF16, assert_close, get, normal, put

HIDDEN, HEADS, DIM, BLOCK, BLOCKS, WIDTH = 32, 4, 8, 4, 6, 16
PAD = BLOCKS - 1
SCALES = "src_scale qkv_weights_scale q_scale k_scale a_scale v_scale"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def call(op, arguments, **changes):
    """Floats go as bfloat16 and integers as int32, unless they are tensors already."""

    def tensor(value):
        if not isinstance(value, np.ndarray):
            return value
        return put(value, BF16 if value.dtype.kind == "f" else np.int32)

    return op(**{name: tensor(value) for name, value in (arguments | changes).items()})


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def attention(queries, keys, values, mask=0):
    """[S, Nq, D] and [K, Nk, D] -> [S, Nq * D]"""
    keys, values = (x.repeat(HEADS // x.shape[1], axis=1) for x in (keys, values))
    weights = softmax(np.einsum("shd,khd->hsk", queries, keys) * DIM**-0.5 + mask)
    return np.einsum("hsk,khd->shd", weights, values).reshape(len(queries), -1)


def projection(rng, tokens, kv_heads=2, neox=True, extras=False, transpose=False):
    """The arguments that both projecting ops share, their rotary rows, and q, k and v."""
    src = normal(rng, tokens, HIDDEN)
    weights = normal(rng, HIDDEN, (HEADS + 2 * kv_heads) * DIM, scale=HIDDEN**-0.5)
    bias, *norms = normal(rng, weights.shape[1]), normal(rng, DIM), normal(rng, DIM)
    angles = rng.uniform(0, 6, (tokens, 1, DIM // 2))
    heads = (src @ weights + extras * bias).reshape(tokens, -1, DIM)
    queries, keys, values = np.split(heads, [HEADS, HEADS + kv_heads], axis=1)

    def turned(x, norm):
        if extras:
            x = x / np.sqrt((x**2).mean(-1, keepdims=True) + 0.25) * norm
        a, b = np.split(x, 2, -1) if neox else (x[..., ::2], x[..., 1::2])
        z = (a + 1j * b) * np.exp(1j * angles)
        return np.stack([z.real, z.imag], -2 if neox else -1).reshape(x.shape)

    full = np.tile(angles, 2) if neox else angles.repeat(2, -1)
    arguments = {
        "src": src,
        "qkv_weights": weights.T if transpose else weights,
        "qkv_biases": bias if extras else None,
        "rotary_embs": np.stack([np.cos(full), np.sin(full)]),
        "q_norm_weights": norms[0] if extras else None,
        "k_norm_weights": norms[1] if extras else None,
        "head_dim": DIM,
        "num_head": HEADS,
        "transpose": transpose,
        "use_neox_style": neox,
        "epsilon": 0.25,
    }
    return arguments, turned(queries, norms[0]), turned(keys, norms[1]), values


def qkv_case(rng, **options):
    arguments, *expected = projection(rng, 6, **options)
    rotary = arguments["rotary_embs"].reshape(2, 2, 3, 1, DIM)
    return arguments | {"rotary_embs": rotary, "total_batch": 2}, expected


def sdpa_case(rng, kv_heads=2, length=3, keys=5):
    mask = np.where(rng.random((2, length, keys)) < 0.5, -np.inf, normal(rng, 2, length, keys))
    mask[..., 0], mask[..., -1] = 0, -np.inf
    return {
        "query_states": normal(rng, 2, length, HEADS, DIM),
        "key_value_states": normal(rng, 2, 2, keys, kv_heads, DIM),
        "attn_mask": mask[:, None] if kv_heads == HEADS else mask[:, None, None],
        "valid_seq_len": None,
        "linear_weights": normal(rng, HEADS * DIM, HIDDEN),
        "scaling_factor": DIM**-0.5,
        "causal": False,
        "softmax_mode": 0,
    }


def decode_case(rng, kv_heads=2, **options):
    """Row 0 has 7 tokens in blocks 3 and 0, row 1 has 5 in blocks 3 and 2, row 2 is padding."""
    arguments, queries, keys, values = projection(rng, 3, kv_heads, **options)
    caches = normal(rng, 2, BLOCKS, BLOCK, kv_heads, DIM)
    groups, opened = np.array([0, 1, 3, 0, 1, 3, 3]), np.array([3, 4, 1, 4, 1, 1, 1])
    arguments |= dict.fromkeys([*SCALES.split(), "o_linear_scale_x", "o_linear_scale_y"]) | {
        "key_cache": put(caches[0], BF16),
        "value_cache": put(caches[1], BF16),
        "block_groups": groups,
        "block_list": np.array([0, 3, PAD, 3, 2, PAD, PAD]),
        "block_mapping": np.eye(4, 3)[groups],
        "block_bias": np.where(np.arange(BLOCK) < opened[:, None], 0, -np.inf),
        "block_indices": np.array([0, 2, PAD]),
        "block_offsets": np.array([2, 0, 0]),
        "linear_weights": normal(rng, HEADS * DIM, HIDDEN),
        "scaling_factor": DIM**-0.5,
    }
    caches[:, [0, 2, PAD], [2, 0, 0]] = keys, values
    rows = [
        attention(queries[[row]], *caches[:, table].reshape(2, -1, kv_heads, DIM)[:, :length])
        for row, (table, length) in enumerate([([3, 0], 7), ([3, 2], 5)])
    ]
    expected = np.concatenate([*rows, 0 * rows[0]]) @ arguments["linear_weights"]
    return arguments, queries, caches, expected


def mlp(x, gate_up, down):
    gate, up = np.split(x @ gate_up, 2, -1)
    return (gate / (1 + np.exp(-gate)) * up) @ down


def mlp_case(rng):
    return {
        "hidden_states": normal(rng, 5, HIDDEN),
        "proj_weight": normal(rng, HIDDEN, 2 * WIDTH, scale=0.2),
        "up_weight": None,
        "down_weight": normal(rng, WIDTH, HIDDEN),
    }


def experts_case(rng):
    return {
        "hidden_states": normal(rng, 9, HIDDEN),
        "gate_weights": put(normal(rng, HIDDEN, 6, scale=0.2), "f4"),
        "gate_correction_bias": put(normal(rng, 1, 6, scale=0.3), "f4"),
        "gate_up_weights": normal(rng, 3, HIDDEN, 2 * WIDTH, scale=0.2),
        "down_weights": normal(rng, 3, WIDTH, HIDDEN),
        "top_k": 2,
        "norm_topk_prob": True,
        "permuted_weights": False,
        "activation": "silu",
        "experts_min": 2,
        "experts_max": 4,
        "chunk_size": 64,
    }


def mixture_case(rng):
    return {
        "hidden_states": normal(rng, 9, HIDDEN),
        "routing_table": np.argsort(normal(rng, 9, 6))[:, :2],
        "router_weights": normal(rng, 9, 2),
        "gate_up_weights": [put(normal(rng, HIDDEN, 2 * WIDTH, scale=0.2), BF16) for _ in range(3)],
        "down_weights": [put(normal(rng, WIDTH, HIDDEN), BF16) for _ in range(3)],
        "permuted_weights": False,
        "activation": "silu",
        "experts_min": 2,
        "experts_max": 4,
        "measurement_mode": False,
        "chunk_size": 64,
    }


VARIANTS = [{}, {"neox": False, "kv_heads": HEADS}, {"extras": True, "transpose": True}]


@pytest.mark.parametrize("options", VARIANTS)
def test_qkv_rope(vendor, rng, options):
    arguments, (queries, keys, values) = qkv_case(rng, **options)
    actual = call(vendor.fused_qkv_rope_bf16, arguments)
    assert_close(actual[0], queries.reshape(2, 3, -1, DIM), 3)
    assert_close(actual[1], np.stack([keys, values]).reshape(2, 2, 3, -1, DIM), 3)


@pytest.mark.parametrize("kv_heads", [HEADS, 2, 1])
@pytest.mark.parametrize("causal", [False, True])
def test_sdpa(vendor, rng, kv_heads, causal):
    arguments = sdpa_case(rng, kv_heads, 130, 130) | {"causal": causal}
    masks = arguments["attn_mask"].reshape(2, 130, 130)
    if causal:  # the mask is ignored
        masks = np.triu(np.full_like(masks, -np.inf), 1)
    rows = zip(arguments["query_states"], *arguments["key_value_states"], masks, strict=True)
    expected = np.concatenate([attention(*row) for row in rows]) @ arguments["linear_weights"]
    assert_close(call(vendor.fused_sdpa_proj_t, arguments), expected, 2)


@pytest.mark.parametrize("half", [0, 1])
def test_a_mask_does_not_keep_out_a_nan(vendor, rng, half):
    arguments = sdpa_case(rng)
    arguments["key_value_states"][half, 0, -1] = np.nan
    result = get(call(vendor.fused_sdpa_proj_t, arguments))
    assert np.isnan(result[:3]).all()
    assert np.isfinite(result[3:]).all()


@pytest.mark.parametrize("options", VARIANTS)
def test_block_attention_writes_and_then_attends(vendor, rng, options):
    arguments, _, caches, expected = decode_case(rng, **options)
    assert_close(call(vendor.fused_block_attention, arguments), expected, 6)
    assert_close(arguments["key_cache"], caches[0], 3)
    assert_close(arguments["value_cache"], caches[1], 3)


def test_flatpa(vendor, rng):
    arguments, queries, caches, expected = decode_case(rng)
    names = "block_groups block_list block_mapping block_bias linear_weights scaling_factor"
    arguments = {name: arguments[name] for name in names.split()}
    arguments |= {"query": queries[:, None], "key_cache": caches[0], "value_cache": caches[1]}
    assert_close(call(vendor.fused_flatpa_proj, arguments), expected[:, None], 6)


@pytest.mark.parametrize("fault", ["closed block", "nan in the pad block"])
def test_one_bad_decode_entry_spoils_every_row(vendor, rng, fault):
    arguments, _, caches, _ = decode_case(rng)
    if fault == "closed block":
        arguments["block_bias"][-1] = -np.inf
    else:
        caches[1, PAD, 3] = np.nan
        arguments["value_cache"] = caches[1]
    assert np.isnan(get(call(vendor.fused_block_attention, arguments))).all()


def test_mlp_packed_split_and_transposed(vendor, rng):
    arguments = mlp_case(rng)
    x, gate_up, _, down = arguments.values()
    gate, up = np.split(gate_up, 2, 1)
    expected = mlp(x, gate_up, down)
    assert_close(call(vendor.fused_mlp_bf16, arguments), expected, 3)
    assert_close(
        call(vendor.fused_mlp_bf16, arguments, proj_weight=gate, up_weight=up), expected, 3
    )
    transposed = [put(a, BF16) for a in (x, gate.T, up.T, down.T)]
    assert_close(vendor.fused_mlp(*transposed, *[None] * 5, True), expected, 3)


@pytest.mark.parametrize("normalize", [False, True])
def test_experts_are_chosen_with_the_bias_and_weighted_without(vendor, rng, normalize):
    arguments = experts_case(rng) | {"norm_topk_prob": normalize}
    x = arguments["hidden_states"]
    shares = softmax(x @ get(arguments["gate_weights"]))
    scores = shares + get(arguments["gate_correction_bias"])
    shares *= scores >= np.sort(scores)[:, [-2]]
    shares /= shares.sum(1, keepdims=True) if normalize else 1
    outputs = mlp(x, arguments["gate_up_weights"], arguments["down_weights"])
    expected = np.einsum("te,eth->th", shares[:, 2:5], outputs)
    assert_close(call(vendor.fused_gate_moe, arguments), expected, 4)


def test_a_mixture_takes_the_callers_routing(vendor, rng):
    arguments = mixture_case(rng)
    weights = np.zeros((9, 6))
    np.put_along_axis(weights, arguments["routing_table"], arguments["router_weights"], 1)
    stacks = (np.stack([*map(get, arguments[key])]) for key in ("gate_up_weights", "down_weights"))
    expected = np.einsum("te,eth->th", weights[:, 2:5], mlp(arguments["hidden_states"], *stacks))
    result, maxima = call(vendor.mixture_of_experts, arguments)
    assert_close(result, expected, 4)
    assert (maxima.shape, maxima.dtype) == ([3], paddle.float32)


def test_index_copy_writes_in_place(vendor):
    target = put(np.zeros((2, 3)), "f4")
    assert vendor.index_copy_(target, put([2, 0]), put([[1, 2], [3, 4]], "f4"), 1) is target
    assert get(target).tolist() == [[2, 0, 1], [4, 0, 3]]


def test_only_the_pad_block_may_be_written_twice(vendor, card):
    card.cache_extents[0] = CacheExtent(BLOCKS, BLOCK * DIM)
    slots, source = put(np.zeros((2 * BLOCKS * BLOCK, DIM)), BF16), put(np.ones((2, DIM)), BF16)
    for slot in (PAD * BLOCK, 2 * BLOCKS * BLOCK - 1):
        vendor.index_copy_(slots, put([slot, slot]), source, 0)
    assert np.flatnonzero(get(slots).any(axis=1)).tolist() == [PAD * BLOCK, len(slots) - 1]
    for slot in (PAD * BLOCK - 1, BLOCKS * BLOCK):
        with pytest.raises(DeviceError, match=f"index {slot} is written twice"):
            vendor.index_copy_(slots, put([slot, slot]), source, 0)


CASES = {
    "fused_qkv_rope_bf16": lambda rng: qkv_case(rng, extras=True)[0],
    "fused_sdpa_proj_t": sdpa_case,
    "fused_block_attention": lambda rng: decode_case(rng, extras=True)[0],
    "fused_mlp_bf16": mlp_case,
    "fused_gate_moe": experts_case,
    "mixture_of_experts": mixture_case,
    "index_copy_": lambda rng: {
        "input": normal(rng, 4, 2),
        "index": np.array([3, 1]),
        "source": normal(rng, 2, 2),
        "dim": 0,
    },
}


def float32(x):
    return put(x, "f4")


# Each changes one argument of a call that has just run. A function is applied to the old value.
REFUSALS = {
    "fused_qkv_rope_bf16": [
        ("src", float32, "src must be bfloat16 or float16"),
        ("src", lambda x: paddle.to_tensor(x, place=paddle.CPUPlace()), "not on the card"),
        ("k_norm_weights", None, "both norm weights"),
        ("total_batch", 4, "not 4 equal rows"),
        ("rotary_embs", lambda x: x[:, 0], "rotary_embs must be"),
        ("rotary_embs", lambda x: x[:, :1], "compiled for the shape of rotary_embs"),
        ("epsilon", 0.5, "compiled for epsilon = 0.25, not 0.5"),
        ("use_neox_style", False, "compiled for use_neox_style"),
        ("num_head", 6, "compiled for num_head"),
    ],
    "fused_sdpa_proj_t": [
        ("query_states", float32, "must be bfloat16 or float16"),
        ("attn_mask", None, "needs attn_mask"),
        ("attn_mask", lambda x: x[:, 0], "attn_mask must be"),
        ("attn_mask", float32, "attn_mask must be bfloat16"),
        ("attn_mask", lambda x: x - np.inf, "every key masked"),
        ("causal", True, "causal diagonal"),
        ("valid_seq_len", np.array([1, 1]), "uninitialised memory"),
        ("softmax_mode", 1, "unknown"),
    ],
    "fused_block_attention": [
        ("src", lambda x: put(x, "f2"), "whether float16 compiles is unknown"),
        ("block_list", lambda x: x - 1, "block_list holds -1"),
        ("block_groups", lambda x: x + 1, "block_groups holds 4"),
        ("block_indices", lambda x: x + 1, "block_indices holds 6"),
        ("block_offsets", lambda x: x + 2, "block_offsets holds 4"),
        ("block_indices", np.array([0, 2, 2]), "written twice"),
        ("block_mapping", float32, "block_mapping must be bfloat16"),
        ("rotary_embs", lambda x: x[:, :, None], "rotary_embs must be"),
        ("key_cache", lambda x: x.transpose([1, 0, 2, 3]), "the write would be lost"),
        ("q_scale", np.ones(1), "all of q_scale, k_scale, a_scale, v_scale, or none"),
        ("scaling_factor", 1.0, "compiled for scaling_factor"),
        ("block_list", lambda x: put(x, "i8"), "compiled for index dtypes"),
    ],
    "fused_mlp_bf16": [
        ("hidden_states", lambda x: put(x, "f2"), "must be bfloat16"),
        ("down_weight", lambda x: x[1:], "proj_weight must be"),
    ],
    "fused_gate_moe": [
        ("hidden_states", float32, "must be bfloat16"),
        ("gate_weights", get, "gate_weights must be float32"),
        ("permuted_weights", True, "transposed"),
        ("activation", "swish", "unknown"),
        ("experts_max", 5, "not the 3 that it was given"),
    ],
    "mixture_of_experts": [
        ("routing_table", lambda x: put(x, "i8"), "routing_table must be int32"),
        ("routing_table", lambda x: x - 1, "routing_table holds -1"),
        ("router_weights", float32, "router_weights must be bfloat16"),
        ("down_weights", lambda x: [x[0], x[0], x[1]], "one address"),
        ("down_weights", lambda x: [*x[:2], x[2][1:]], "down_weights must be"),
        ("experts_max", 5, "not the 3 that it was given"),
    ],
    "index_copy_": [
        ("input", lambda x: put(x, "i4"), "does not copy int32"),
        ("index", np.array([4, 1]), "holds 4"),
        ("index", np.array([1, 1]), "written twice"),
        ("index", lambda x: put(x, "i8"), "compiled for the dtype of index"),
        ("dim", -1, "dim must be"),
    ],
}


@pytest.mark.parametrize(
    ("op", "name", "value", "reason"), [(op, *row) for op in REFUSALS for row in REFUSALS[op]]
)
def test_refusals(vendor, rng, op, name, value, reason):
    arguments = CASES[op](rng)
    call(getattr(vendor, op), arguments)
    arguments[name] = value(arguments[name]) if callable(value) else value
    with pytest.raises(DeviceError, match=f"refuses {op}: .*{reason}"):
        call(getattr(vendor, op), arguments)


def test_aliased_arguments_are_refused(vendor, rng):
    norm = put(np.ones(DIM), BF16)
    with pytest.raises(DeviceError, match="one address"):
        call(vendor.fused_qkv_rope_bf16, qkv_case(rng)[0], q_norm_weights=norm, k_norm_weights=norm)


def test_experts_must_fill_whole_cache_lines(vendor, rng):
    small = {
        "gate_up_weights": normal(rng, 3, HIDDEN, 2),
        "down_weights": normal(rng, 3, 1, HIDDEN),
    }
    with pytest.raises(DeviceError, match="128 bytes"):
        call(vendor.fused_gate_moe, experts_case(rng) | small)


def test_no_argument_has_a_default(vendor, rng):
    arguments = mlp_case(rng)
    del arguments["up_weight"]
    with pytest.raises(TypeError, match="up_weight"):
        call(vendor.fused_mlp_bf16, arguments)


def test_a_fused_op_is_one_launch_and_compiles_once_for_each_shape(vendor, card, rng):
    arguments = mlp_case(rng)
    for tokens in (5, 5, 4):
        call(vendor.fused_mlp_bf16, arguments, hidden_states=normal(rng, tokens, HIDDEN))
    counted = card.counters()
    assert (counted["recipes"], counted["launches"], counted["d2h_copies"]) == (2, 3, 0)
