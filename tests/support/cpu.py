"""Small steps for the cpu back end's tests, and NumPy formulas in float64 to hold them against."""

import math

import ml_dtypes
import numpy as np

from hpu_runner.forward_meta.build import Rows, Tables, build_forward_meta, needed_shape
from hpu_runner.forward_meta.shapes import StepShape
from hpu_runner.forward_meta.step import FORWARD, Step
from hpu_runner.ops.specs import Projection

ACTIVATIONS = {
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
}


def to_bfloat16(x):
    return np.asarray(x, np.float32).astype(ml_dtypes.bfloat16).astype(np.float32)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def projection(rng, outputs, inputs, bias=False):
    """Its weights are the same numbers in bfloat16."""
    weight = to_bfloat16(normal(rng, outputs, inputs) / math.sqrt(inputs))
    return Projection(weight, normal(rng, outputs) if bias else None)


def rounding_of(backend):
    """What becomes of a product's inputs: some paths multiply bfloat16 by bfloat16."""
    weights = backend.options.quantization or backend.options.dtype
    in_dots = backend.path in ("avx512_bf16", "amx", "amx_emulated")
    return to_bfloat16 if in_dots and weights == "bfloat16" else np.asarray


def project(spec, x, rounding=np.asarray):
    product = np.float64(rounding(x)) @ np.float64(spec.weight).T
    return product + (0 if spec.bias is None else spec.bias)


def norm(spec, x):
    x = np.float64(x) - (np.float64(x).mean(-1, keepdims=True) if spec.centered else 0)
    scaled = x / np.sqrt((x * x).mean(-1, keepdims=True) + spec.eps) * spec.weight
    return scaled + (0 if spec.bias is None else spec.bias)


def mlp(spec, x, rounding=np.asarray):
    inner = ACTIVATIONS[spec.activation](project(spec.gate or spec.up, x, rounding))
    inner *= project(spec.up, x, rounding) if spec.gate else 1
    return project(spec.down, inner, rounding)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def run(backend, op, x, *more):
    return backend.to_host(op(backend.from_host(x), *more))


def assert_same_bits(a, b):
    assert np.isfinite(a).all()
    np.testing.assert_array_equal(a.view(np.uint32), b.view(np.uint32))


class Requests:
    """Requests with scattered blocks, in a cache that is full of NaN."""

    def __init__(self, backend, shape, lengths, source_lens=None):
        size = backend.options.limits.block_size
        width = -(-max(lengths) // size)
        self.backend, self.blocks = backend, len(lengths) * width
        rng = np.random.default_rng(0)
        self.tables = Tables(
            token_ids=rng.integers(0, 50, (len(lengths), max(lengths)), np.int32),
            block_tables=np.int32(rng.permutation(self.blocks).reshape(1, -1, width)),
            block_size=size,
            pad_block=self.blocks,
        )
        self.source_lens = np.int32(source_lens or [0] * len(lengths))
        backend.allocate_cache(shape, self.blocks)
        backend.fill_blocks(range(self.blocks + 1), math.nan)

    def meta(self, chunks=(), decodes=(), padding=0):
        """`chunks` are (slot, start, count), and `decodes` are (slot, position)."""
        prefill, decode = _rows(chunks), _rows([(*row, 1) for row in decodes])
        need = needed_shape(prefill, decode, self.tables.block_size)
        shape = StepShape(*(size + padding for size in need))
        meta = build_forward_meta(self.tables, prefill, decode, shape)
        for part in (meta.prefill, meta.decode):
            part.source_lens = self.source_lens[part.slots]
        return meta

    def upload(self, *args, **kwargs):
        meta = self.meta(*args, **kwargs)
        self.backend.upload(Step({FORWARD: meta}))
        return meta

    def run(self, op, inputs, chunks=(), decodes=(), padding=0):
        """Feeds `inputs[slot][position]`, and NaN as padding. Returns the real rows in order."""
        meta = self.upload(chunks, decodes, padding)
        rows = [inputs[slot][start : start + count] for slot, start, count in chunks]
        rows += [inputs[slot][position : position + 1] for slot, position in decodes]
        prefill = np.arange(sum(count for _, _, count in chunks))
        real = np.concatenate([prefill, meta.prefill.num_tokens + np.arange(len(decodes))])
        x = np.full((len(meta.positions), rows[0].shape[1]), np.nan, np.float32)
        x[real] = np.concatenate(rows)
        return run(self.backend, op, x, meta)[real]


def _rows(triples):
    return Rows(*np.int32(triples).reshape(-1, 3).T.copy())
