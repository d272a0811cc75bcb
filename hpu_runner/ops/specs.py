"""What a model hands a back end to make each op: weights and the few facts that go with them.

Weights are host arrays in the checkpoint's own dtype (float32, float16 or bfloat16), already cut
to this rank's shard, and not always contiguous. A back end converts and packs them at once, and
keeps no reference, so that a checkpoint is never in memory twice.

An option is a field with a default, which turns it off. A back end fuses only specs whose options
it lists, so a new option of a large op needs no word in any back end.

H: hidden size. Nq, Nk: query and KV heads on this rank. D: head size. V: vocabulary.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields, is_dataclass
from enum import Enum
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpu_runner.ops.formats import Format, Scales, format_of
from hpu_runner.ops.formats import Weights as Weights
from hpu_runner.ops.lora import Target

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "tanh"]


class Fp8(NamedTuple):
    """Says that a projection rounds its weights and its inputs to FP8."""

    input_max: float | None  # the largest magnitude; None lets experts find it in each step


class CacheMaxima(NamedTuple):
    """The largest magnitudes in attention, after any norm and rotation, for an FP8 cache."""

    queries: float
    keys: float
    values: float


@dataclass(frozen=True)
class Projection:
    """A linear map: x @ widened().T + bias."""

    weight: Weights  # [out, in]: floats, or with `scales`, a quantized checkpoint's codes
    bias: Weights | None = None  # [out]
    scales: Scales | None = None
    lora: Target | None = None  # its x is then all of a pass, whose tokens' adapters update it
    fp8: Fp8 | None = None  # on all of a large op's projections or on none; see `takes_fp8`

    @property
    def shape(self) -> tuple[int, int]:
        """The number of outputs, and of inputs."""
        return self.weight.shape[0], self.weight.shape[1]

    @property
    def format(self) -> Format:
        return format_of(self.weight)

    def widened(self) -> Weights:
        """The weights as [out, in] floats. Plain floats are not copied."""
        return self.weight if self.scales is None else self.scales.widen(self.weight)


@dataclass(frozen=True)
class EmbeddingSpec:
    """An embedding: tokens[id] + positions[position] + token_types[type]."""

    tokens: Weights  # [V on this rank, H]; an id on another rank gives zeros
    first_token: int = 0  # the id of row 0
    positions: Weights | None = None  # [at least max_model_len, H]
    token_types: Weights | None = None  # [types, H]
    vocab_size: int | None = None  # of all ranks together; None if `tokens` is all there are
    untied: bool = False  # known to serve no head, so it may be rounded as any other matrix is


@dataclass(frozen=True)
class NormSpec:
    """An RMS norm, or with `centered`, LayerNorm."""

    weight: Weights  # [H]
    eps: float
    centered: bool = False
    bias: Weights | None = None  # [H]


@dataclass(frozen=True, eq=False)
class Rotary:
    """The tables of a rotary embedding, with any scaling folded in.

    Layers share one object, so that a back end can pack it once. It turns each head's first R
    values.
    """

    cos: NDArray[np.float32]  # [max_model_len, R / 2]
    sin: NDArray[np.float32]  # [max_model_len, R / 2]
    interleaved: bool = False  # pairs are (2i, 2i + 1), not (i, i + R / 2)
    unrotated: int = 0  # D - R, which is even


class Span(Enum):
    """The keys that a query at position p sees, in a row whose `source_lens` entry is S.

    A source text (all of a BERT input, the encoder's input in T5) takes the first S positions of
    its request, so one block table serves self-attention and cross-attention alike.
    """

    CAUSAL = "causal"  # S to p, inclusive; S is 0 in a decoder-only model
    SOURCE = "source"  # 0 up to S, wherever p is


@dataclass(frozen=True)
class KeyValueSpec:
    """The projections that make a layer's keys and values."""

    key: Projection  # [Nk * D, H]
    value: Projection  # [Nk * D, H]
    key_norm: NormSpec | None = None  # RMS over D, before the rotation


@dataclass(frozen=True, kw_only=True)
class AttendSpec:
    """Attention over the cache: softmax(scale * q . k + bias) . v.

    Query head h reads KV head h // (Nq / Nk). The keys and values of every row are in the cache
    before any row reads them.
    """

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    cache_layer: int  # in its group; layers that keep nothing between steps may share one
    cache_group: int = 0
    span: Span = Span.CAUSAL
    # [Nq, 2 * M + 1], read at M + clip(key position - query position, -M, M).
    # Layers that share a table pass the same object.
    position_bias: Weights | None = None
    # A causal query sees this many positions, its own included. Earlier blocks may be gone.
    window: int | None = None
    soft_cap: float | None = None  # c: scale * q . k becomes c * tanh(scale * q . k / c)
    sinks: Weights | None = None  # [Nq] one more score in each head's softmax, whose value is zero
    # L: no values are cached. A key's first L channels serve as its value, and a head yields L.
    latent_dim: int | None = None
    cache_maxima: CacheMaxima | None = None

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim


@dataclass(frozen=True)
class AttentionSpec(AttendSpec):
    """An attention block: project, norm and rotate the heads, attend, and project the result."""

    query: Projection  # [Nq * D, H]
    key_value: KeyValueSpec | None  # None reads what `Backend.cache_writer` wrote
    output: Projection  # [H, Nq * D]
    rotary: Rotary | None = None
    query_norm: NormSpec | None = None  # RMS over D, before the rotation


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec:
    """A causal attention block whose keys and values are all made of one latent, as in DeepSeek.

    A head's query and key are Dn plain channels, then Dr rotated ones, which all keys share. Its
    value has Dv. The cache holds the normed latent and the rotated channels: L + Dr a position.
    """

    num_heads: int
    scale: float
    cache_layer: int
    cache_group: int = 0
    query_down: Projection | None = None  # [Q, H]; with `query_norm`, it comes before `query`
    query_norm: NormSpec | None = None
    query: Projection  # [Nq * (Dn + Dr), Q or H]
    latent: Projection  # [L + Dr, H]
    latent_norm: NormSpec  # over L
    key_value: Projection  # [Nq * (Dn + Dv), L], without a bias
    output: Projection  # [H, Nq * Dv]
    rotary: Rotary  # over Dr

    @property
    def attend(self) -> AttendSpec:
        """Its attention over the cached latents, once the queries have absorbed `key_value`."""
        return AttendSpec(
            num_heads=self.num_heads,
            num_kv_heads=1,
            head_dim=self.latent.shape[0],
            latent_dim=self.key_value.shape[1],
            scale=self.scale,
            cache_layer=self.cache_layer,
            cache_group=self.cache_group,
        )


class ClampedGate(NamedTuple):
    """gpt-oss's gate: g * sigmoid(slope * g) * (u + 1).

    g is the gate, at most `limit`, and u what it gates, within `limit` of zero.
    """

    limit: float
    slope: float


@dataclass(frozen=True)
class MlpSpec:
    """An MLP: down(activation(gate(x)) * up(x)), or without a gate, down(activation(up(x)))."""

    up: Projection  # [I, H]
    down: Projection  # [out, I]
    gate: Projection | None = None  # [I, H]
    activation: Activation = "silu"
    clamp: ClampedGate | None = None  # with a gate, in place of the activation and the product


class ExpertGroups(NamedTuple):
    """Equal runs of experts, of which a token may choose from the best `kept` alone."""

    total: int
    kept: int
    judges: Literal[1, 2]  # a group's score is the sum of this many of its best experts' scores


@dataclass(frozen=True, kw_only=True)
class RouteSpec:
    """A router: the weight that each token gives each of E experts.

    An expert's share is scoring(router(x) + `logit_bias`), in float32, and its score is that plus
    `routing_bias`. The `top_k` best scores are chosen. Their weights are their shares, which
    `normalize` scales to sum to 1, times `weight_scale`. The others get 0.
    """

    router: Weights  # [E, H], all experts
    top_k: int
    normalize: bool
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    logit_bias: Weights | None = None  # [E]
    routing_bias: Weights | None = None  # [E]
    groups: ExpertGroups | None = None
    weight_scale: float = 1.0  # above 0


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec(RouteSpec):
    """Routed experts: the weighted sum of a token's chosen ones, of those that this rank holds."""

    experts: Sequence[MlpSpec]  # of one size
    first_expert: int = 0  # the router's index of experts[0]


def options_in_use(spec: object) -> set[str]:
    """The names of the options that are on in `spec`, and in the specs within it."""
    if isinstance(spec, list | tuple):
        return set().union(*map(options_in_use, spec))
    names: set[str] = set()
    for field in fields(spec) if is_dataclass(spec) else ():
        value, off = getattr(spec, field.name), field.default
        if off is not MISSING and (value is not None if off is None else value != off):
            names.add(field.name)
        names |= options_in_use(value)
    return names
