"""FastDeploy's step on a Gaudi, as the launches and copies that it makes.

Listed from the source of FastDeploy 8c3513a (its HPU runner, attention back end and sampler) and of
the plugin d6f30d6e (prepare_block_metadata and the other ops around the model). The fused ops are
the simulator's own, with their shape checks and costs. Any other launch moves each of its tensors
once, which is the simulator's rule for a plain kernel. That makes FastDeploy's sampler cheap: its
penalties, softmax and sort of 4,096 candidates count as one pass over the logits.
Its waits for profiling are off, as with HPU_PERF_BREAKDOWN_SYNC_MODE=0.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from benchmarks.card.setting import (
    FASTDEPLOY_HOST,
    HEAD_DIM,
    HEADS,
    HIDDEN,
    KV_HEADS,
    LAYERS,
    MAX_MODEL_LEN,
    MAX_NUM_SEQS,
    MLP_WIDTH,
    VOCABULARY,
)
from hpu_runner.ops.sim.arrays import BF16, I32, hollow
from hpu_runner.ops.sim.figures import by_case, load_figures
from hpu_runner.ops.sim.fused import decode, mlp, qkv, sdpa
from hpu_runner.ops.sim.prices import Cost, Work, product, work_seconds
from hpu_runner.ops.sim.timeline import Timeline

CASES = by_case(load_figures())
STATE = 2 * HIDDEN  # bytes of a token's hidden state
KEY = 2 * KV_HEADS * HEAD_DIM  # of its key, or its value, in one layer
ROTATION = 2 * 4 * HEAD_DIM  # of its float32 cosines and sines
HISTORY = 8 * MAX_MODEL_LEN  # of a request's row of token ids, which is kept on the card
FEW = 4 * MAX_NUM_SEQS  # of one number for each request
CACHE_BLOCKS = 2  # the size of the cache changes no price


class Settings(NamedTuple):
    """The defaults are FastDeploy's."""

    block_size: int = 64
    max_num_batched_tokens: int = 8192
    prefill_rows: int = 3  # MAX_PREFILL_NUM
    row_step: int = 4  # BATCH_STEP_DECODE
    block_step: int = 16  # BLOCK_STEP_DECODE


class Shape(NamedTuple):
    """All that a step's price depends on."""

    block_size: int
    prefill_rows: int
    length: int  # of each prefill row, padded to the longest and to whole blocks
    cached: int  # before each prefill row, padded to the longest
    decode_rows: int
    padded_rows: int
    blocks: int  # of all decode rows, padded


class Launch(NamedTuple):
    op: str
    recipe: object
    seconds: list[float]  # in each case


class Copy(NamedTuple):
    """To the card or from it."""

    size: int = FEW
    blocking: bool = True


class Price(NamedTuple):
    launches: int
    card: np.ndarray  # [3] seconds
    elapsed: np.ndarray  # [3] seconds, with the host
    recipes: frozenset


def round_up(count, step):
    return -(-count // step) * step


def shape_of(prefill, decode_lengths, settings):
    size, rows = settings.block_size, len(decode_lengths)
    power_of_two = 1 << max(rows - 1, 0).bit_length()
    return Shape(
        size,
        len(prefill),
        round_up(max((row.tokens for row in prefill), default=0), size),
        max((row.cached for row in prefill), default=0),
        rows,
        min(round_up(rows, settings.row_step), power_of_two, MAX_NUM_SEQS),
        round_up(sum(-(-length // size) for length in decode_lengths), settings.block_step),
    )


@cache
def price(shape, admitting=True):
    """A step starts on an idle card and ends with a read, so no other step changes its price."""
    events = [*(admit(shape) if admitting else ()), *step(shape)]
    timelines = [Timeline(case) for case in CASES]
    play(events, shape, timelines)
    launches = [event for event in events if type(event) is Launch]
    card, elapsed = np.array([(timeline.busy, timeline.end) for timeline in timelines]).T
    return Price(len(launches), card, elapsed, frozenset(launch.recipe for launch in launches))


def play(events, shape, timelines):
    host = FASTDEPLOY_HOST.seconds(shape.prefill_rows + shape.decode_rows).tolist()
    for case, timeline in enumerate(timelines):
        timeline.host += host[case]
        for event in events:
            if type(event) is Launch:
                timeline.launch(0, event.seconds[case])
            else:
                timeline.copy(0, event.size)
                if event.blocking:
                    timeline.wait(0)


def step(shape):
    tokens = shape.prefill_rows * shape.length + shape.padded_rows
    norm = _moving("rms_norm", 4 * tokens * STATE)
    attention = []
    if shape.prefill_rows:
        attention += _prefill(shape.prefill_rows, shape.length, shape.cached, shape.block_size)
    if shape.decode_rows:
        attention.append(_decode(shape.padded_rows, shape.blocks, shape.block_size))
    if shape.prefill_rows and shape.decode_rows:
        attention.append(_moving("concat", 2 * tokens * STATE))
    return [
        *_prepare(shape),
        Copy(8 * tokens),
        _moving("embedding", 2 * tokens * STATE),
        *(_mask(shape) if shape.cached else ()),
        *[norm, *attention, norm, _mlp(tokens)] * LAYERS,
        norm,
        *_pick_last_states(shape),
        *_sample(shape.prefill_rows + shape.padded_rows),
    ]


def admit(shape):
    """Each chunk's tokens and settings are written into twenty tensors on the card."""
    uploads = [Copy(8 * (shape.cached + shape.length)), Copy(8 * shape.length), Copy()]
    return [*uploads, *[_moving("set_value")] * 20] * shape.prefill_rows


def _prepare(shape):
    """The lengths and the token ids come down from the card, and the lists go up."""
    yield from [Copy()] * 2
    if rows := shape.prefill_rows:
        rotations = rows * shape.length * ROTATION
        yield from [Copy(), _moving("index_select", 2 * rows * HISTORY), Copy(rows * HISTORY)]
        yield from [Copy()] * 2
        yield from [_moving("slice", 2 * rotations), _moving("cast", 1.5 * rotations)]
    if rows := shape.padded_rows:
        yield from [_moving("slice"), Copy(), Copy()]
        yield from [_moving(op, 2 * rows * ROTATION) for op in ("index_select", "cast")]
        yield from [Copy()] * 3 + [Copy(4 * shape.blocks)] * 2
        yield from [Copy(2 * shape.blocks * rows), Copy(2 * shape.blocks * shape.block_size)]


def _mask(shape):
    """Made once a step, after the longest context is read back: of flags, then of bfloat16."""
    pairs = shape.prefill_rows * shape.length * (shape.cached + shape.length)
    small = [_moving("mask")] * 3
    return [*small, Copy(), *small * 2, *[_moving("mask", n * pairs) for n in (1, 2, 2, 5)]]


@cache
def _prefill(rows, length, cached, block_size):
    tokens, keys = rows * length, cached + length
    projection = qkv.fused_qkv_rope_bf16(
        _bf16(tokens, HIDDEN), _QKV, None, _bf16(2, rows, length, 1, HEAD_DIM), None, None,
        HEAD_DIM, HEADS, rows, False, True, 1e-6,
    )  # fmt: skip
    blocks = tokens // block_size
    write = qkv.index_copy_(
        _blocks(CACHE_BLOCKS, block_size), hollow([blocks], I32), _blocks(blocks, block_size), 0
    )
    gather = [_moving("index_select", 2 * rows * keys * KEY)] * 2
    gather.append(_moving("stack", 4 * rows * keys * KEY))
    attention = sdpa.fused_sdpa_proj_t(
        _bf16(rows, length, HEADS, HEAD_DIM), _bf16(2, rows, keys, KV_HEADS, HEAD_DIM),
        _bf16(rows, 1, 1, length, keys) if cached else None, None, _OUTPUT,
        HEAD_DIM**-0.5, not cached, 0,
    )  # fmt: skip
    return [
        _fused(projection),
        *[_fused(write)] * 2,
        *(gather if cached else ()),
        _fused(attention),
    ]


@cache
def _decode(rows, blocks, block_size):
    kv, by_block, by_row = _blocks(CACHE_BLOCKS, block_size), *(
        hollow([count], I32) for count in (blocks, rows)
    )  # fmt: skip
    call = decode.fused_block_attention(
        _bf16(rows, HIDDEN), _bf16(2, rows, 1, HEAD_DIM), kv, kv, by_block, by_block,
        _bf16(blocks, rows), _bf16(blocks, block_size), by_row, by_row, _QKV, None, _OUTPUT,
        *[None] * 10, HEAD_DIM, HEADS, HEAD_DIM**-0.5, False, True, 1e-6,
    )  # fmt: skip
    return _fused(call)


@cache
def _mlp(tokens):
    up, down = _bf16(HIDDEN, 2 * MLP_WIDTH), _bf16(MLP_WIDTH, HIDDEN)
    return _fused(mlp.fused_mlp_bf16(_bf16(tokens, HIDDEN), up, None, down))


def _pick_last_states(shape):
    """A prefill row's length is read back. In a mixed step, decode rows are copied one by one."""
    one = _moving("set_value", 2 * STATE)
    yield _moving("full", (shape.prefill_rows + shape.padded_rows) * STATE)
    yield from [Copy(), Copy(), one] * shape.prefill_rows
    if shape.prefill_rows:
        yield from [one] * shape.decode_rows
    else:
        yield _moving("set_value", 2 * shape.decode_rows * STATE)


@cache
def _sample(rows):
    """The head, the sampler, and the update of each request's state on the card."""
    logits, small = rows * VOCABULARY, _moving("full")
    select = [_moving("fused_index_select", 4 * rows * HISTORY)]
    spread = [small, _moving("scatter")]
    if rows == MAX_NUM_SEQS:
        select = spread = []
    return [
        _launch("matmul", ("matmul", rows), Cost([product(rows, HIDDEN, VOCABULARY)])),
        _moving("cast", 6 * logits),
        *select,
        *[small, small, _moving("fused_sampler", 4 * logits + 3 * rows * HISTORY)],
        *spread,
        *[Copy(blocking=False)] * 2,
        *[small, small, _moving("update_inputs", 2 * MAX_NUM_SEQS * HISTORY)],
        *[Copy()] * 3,
    ]


def _launch(op, recipe, cost):
    return Launch(op, recipe, [case["launch_seconds"] + work_seconds(cost, case) for case in CASES])


def _fused(call):
    return _launch(call.launch.op, call.launch.key, call.launch.cost())


@cache
def _moving(op, size=FEW):
    return _launch(op, (op, size), Cost([Work(moved=size)]))


def _bf16(*shape):
    return hollow(shape, BF16)


def _blocks(count, block_size):
    return _bf16(count, block_size, KV_HEADS, HEAD_DIM)


_QKV, _OUTPUT = _bf16(HIDDEN, (HEADS + 2 * KV_HEADS) * HEAD_DIM), _bf16(HEADS * HEAD_DIM, HIDDEN)
