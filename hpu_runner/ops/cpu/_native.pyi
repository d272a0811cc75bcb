"""The extension module, built from csrc/. What does not fit raises ValueError.

An empty array stands for an absent one.
"""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

from hpu_runner.forward_meta.meta import Floats, ForwardMeta, Ints
from hpu_runner.forward_meta.sampling import Samples, SamplingMeta

def supported_paths(emulated: bool = False) -> list[str]:
    """The instruction-set paths that this CPU can run, the default first."""

class Machine:
    """One path's kernels, the threads, and the memory that ops share.

    RuntimeError means that the system refused the path or the threads.
    """

    def __init__(self, path: str, threads: int, /) -> None: ...
    def census(self, work: Callable[[], object], /) -> list[list[int]]:
        """The sizes of the tasks of each job that `work` starts. They all run on its thread."""
    def close(self) -> None:
        """End the worker threads. An op that runs later starts new ones."""

class Format(Enum):
    float32 = ...
    bfloat16 = ...
    int8 = ...
    int4 = ...
    nibbles = ...  # this and the two below hold a checkpoint's codes
    coded_float32 = ...
    coded_bfloat16 = ...

class Activation(Enum):
    none = ...
    silu = ...
    gelu = ...
    gelu_tanh = ...
    relu = ...
    tanh = ...

class KvCache:
    """The paged cache. Each of its groups is given as (layers, KV heads, head size, latent)."""

    def __init__(self, machine: Machine, format: Format, block_size: int, /) -> None: ...
    def block_bytes(self, groups: Sequence[tuple[int, int, int, int]], /) -> int: ...
    def allocate(self, groups: Sequence[tuple[int, int, int, int]], blocks: int, /) -> None: ...
    def fill(self, blocks: Sequence[int], value: float, /) -> None: ...
    def copy(self, pairs: Ints, /) -> None: ...

class Op: ...

class Codebook:
    """How codes are read: `levels` are the values of nibbles, and `order` the columns' inputs."""

    def __init__(
        self, group: int, fp8: bool, levels: Sequence[int], inputs: int, order: Sequence[int], /
    ) -> None: ...

class Linear(Op):
    """A projection. `weights` are stacked, or with `gated`, (gate, up). bfloat16 is uint16.

    `clamp` is the (limit, slope) of a clamped gate, or zeros. With a `codebook`, each of `weights`
    is a `codes.Codes` in place of an array.
    """

    def __init__(
        self,
        machine: Machine,
        format: Format,
        weights: list[Any],
        bias: Floats,
        activation: Activation,
        gated: bool,
        clamp: tuple[float, float],
        codebook: Codebook | None = None,
        /,
    ) -> None: ...

class Seating:
    """The seat of each token's adapter, or -1. With none at all, no projection is updated."""

    def __init__(self) -> None: ...
    def assign(self, seats: Ints, /) -> None: ...

class LowRankUpdate:
    """While this lives, each part of `base` adds b(a(x)), with the a and b of the row's seat."""

    def __init__(
        self,
        base: Linear,
        seating: Seating,
        part_widths: Sequence[int],
        seats: int,
        in_bfloat16: bool,
        /,
    ) -> None: ...
    def put(self, seat: int, part: int, a: Floats, b: Floats, /) -> None:
        """a is [rank, in] and b [rank, out]. With a rank of 0 the part is left alone."""

class Embedding(Op):
    def __init__(
        self, tokens: Linear, first_token: int, positions: Linear | None, token_types: Linear | None
    ) -> None: ...

class Add(Op):
    def __init__(self, machine: Machine, /) -> None: ...

class Multiply(Op):
    def __init__(self, machine: Machine, /) -> None: ...

class Activate(Op):
    def __init__(self, machine: Machine, activation: Activation, /) -> None: ...

class Scale(Op):
    def __init__(self, machine: Machine, factor: float, /) -> None: ...

class Weigh(Op):
    def __init__(self, machine: Machine, column: int, /) -> None: ...

class ClampedGate(Op):
    def __init__(self, machine: Machine, limit: float, slope: float, /) -> None: ...

class AddNorm(Op):
    def __init__(
        self, machine: Machine, weight: Floats, bias: Floats, eps: float, centered: bool, /
    ) -> None: ...

class HeadNorm(Op):
    def __init__(self, norm: AddNorm, /) -> None: ...

class Mlp(Op):
    def __init__(self, up: Linear, down: Linear, /) -> None: ...

class Route(Op):
    """A router. `groups` is (total, kept, judges)."""

    def __init__(
        self,
        router: Linear,
        top_k: int,
        normalize: bool,
        sigmoid: bool,
        weight_scale: float,
        groups: tuple[int, int, int],
        routing_bias: Floats,
        /,
    ) -> None: ...

class MixExperts(Op):
    def __init__(self, machine: Machine, experts: Sequence[Mlp], first_expert: int, /) -> None: ...

class Rotary(Op):
    def __init__(
        self, machine: Machine, cos: Floats, sin: Floats, interleaved: bool, unrotated: int, /
    ) -> None: ...

class WriteCache(Op):
    def __init__(self, cache: KvCache, group: int, layer: int, /) -> None: ...

class Attend(Op):
    """Queries against the cache. `heads` is (query heads, KV heads, head size, latent size).

    A latent size, a window or a soft cap of 0 is none.
    """

    def __init__(
        self,
        cache: KvCache,
        group: int,
        layer: int,
        heads: tuple[int, int, int, int],
        scale: float,
        causal: bool,
        window: int,
        soft_cap: float,
        position_bias: Floats,
        sinks: Floats,
        /,
    ) -> None: ...

class HeadLinear(Op):
    def __init__(self, machine: Machine, heads: Sequence[Linear], /) -> None: ...

class JoinHeads(Op):
    def __init__(self, machine: Machine, heads: int, /) -> None: ...

class LatentAttend(Op):
    def __init__(self, absorb: HeadLinear, attend: Attend, expand: HeadLinear, /) -> None: ...

class Attention(Op):
    """A whole attention block. `projection` yields [queries | keys | values], or queries alone."""

    def __init__(
        self,
        projection: Linear,
        query_norm: AddNorm | None,
        key_norm: AddNorm | None,
        rotary: Rotary | None,
        attend: Attend,
        output: Linear,
    ) -> None: ...

class Pass:
    """A checked copy of `meta`, with the blocks of one cache group."""

    def __init__(self, meta: ForwardMeta, group: int, block_size: int, /) -> None: ...

class Program:
    """Ops in order, as (op, inputs, outputs), with operands numbered as `run`'s buffers are."""

    def __init__(
        self, machine: Machine, instructions: Sequence[tuple[Op, Sequence[int], Sequence[int]]], /
    ) -> None: ...
    def run(
        self, buffers: Sequence[Floats], passes: Sequence[Pass] = (), ids: Ints | None = None
    ) -> None:
        """Run the ops, without the GIL. `passes` has one for each cache group."""

def sample(machine: Machine, logits: Floats, meta: SamplingMeta, into: Samples, /) -> None:
    """Fills the arrays that `into` has, except for the log-probabilities of a failed row."""
