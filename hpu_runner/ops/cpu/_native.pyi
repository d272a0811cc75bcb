"""The extension module, built from csrc/. What does not fit raises ValueError.

An empty array stands for an absent one.
"""

from collections.abc import Sequence
from enum import Enum
from typing import Any

from numpy.typing import NDArray

from hpu_runner.forward_meta.meta import Floats, ForwardMeta, Ints
from hpu_runner.forward_meta.sampling import Samples, SamplingMeta

def supported_paths() -> list[str]:
    """The instruction-set paths that this CPU can run, fastest first."""

class Machine:
    """One path's kernels, the threads, and the memory that ops share."""

    def __init__(self, path: str, threads: int, /) -> None: ...

class Format(Enum):
    float32 = ...
    bfloat16 = ...
    int8 = ...

class Activation(Enum):
    none = ...
    silu = ...
    gelu = ...
    gelu_tanh = ...
    relu = ...
    tanh = ...

class KvCache:
    """A shape is (layers, KV heads, head size)."""

    def __init__(self, machine: Machine, format: Format, block_size: int, /) -> None: ...
    def block_bytes(self, shape: tuple[int, int, int], /) -> int: ...
    def allocate(self, shape: tuple[int, int, int], blocks: int, /) -> None: ...
    def fill(self, blocks: Sequence[int], value: float, /) -> None: ...
    def copy(self, pairs: Ints, /) -> None: ...

class Op: ...

class Linear(Op):
    """`weights` are stacked, or with `gated`, are (gate, up). bfloat16 comes as uint16."""

    def __init__(
        self,
        machine: Machine,
        format: Format,
        weights: Sequence[NDArray[Any]],
        bias: Floats,
        activation: Activation,
        gated: bool,
        /,
    ) -> None: ...

class Embedding(Op):
    def __init__(
        self, tokens: Linear, first_token: int, positions: Linear | None, token_types: Linear | None
    ) -> None: ...

class Add(Op):
    def __init__(self, machine: Machine, /) -> None: ...

class AddNorm(Op):
    def __init__(
        self, machine: Machine, weight: Floats, bias: Floats, eps: float, centered: bool, /
    ) -> None: ...

class Mlp(Op):
    def __init__(self, up: Linear, down: Linear, /) -> None: ...

class Experts(Op):
    def __init__(
        self,
        router: Linear,
        experts: Sequence[Mlp],
        first_expert: int,
        top_k: int,
        normalize: bool,
        routing_bias: Floats,
        /,
    ) -> None: ...

class Rotary:
    def __init__(self, cos: Floats, sin: Floats, interleaved: bool, /) -> None: ...

class Heads:
    """Projects [queries | keys | values], and writes the cache.

    `dims` is (query heads, KV heads, head size).
    """

    def __init__(
        self,
        projection: Linear,
        cache: KvCache,
        layer: int,
        dims: tuple[int, int, int],
        scale: float,
        query_norm: AddNorm | None,
        key_norm: AddNorm | None,
        rotary: Rotary | None,
    ) -> None: ...

class CacheWriter(Op):
    def __init__(
        self, projection: Linear, cache: KvCache, layer: int, key_norm: AddNorm | None
    ) -> None: ...

class Attention(Op):
    def __init__(
        self, heads: Heads, output: Linear, causal: bool, position_bias: Floats, /
    ) -> None: ...

class Pass:
    """A checked copy of `meta`, with the blocks of one cache group."""

    def __init__(self, meta: ForwardMeta, group: int, block_size: int, /) -> None: ...

class Program:
    """Instructions are (op, inputs, outputs), with operands numbered as `run`'s buffers are."""

    def __init__(
        self, machine: Machine, instructions: Sequence[tuple[Op, Sequence[int], Sequence[int]]], /
    ) -> None: ...
    def run(
        self, buffers: Sequence[Floats], where: Pass | None = None, ids: Ints | None = None
    ) -> None:
        """Releases the GIL."""

def sample(machine: Machine, logits: Floats, meta: SamplingMeta, into: Samples, /) -> None:
    """Fills the arrays that `into` has, except for the log-probabilities of a failed row."""
