"""Blocks: how one layer of a model wires its ops together. T: tokens in a pass. H: hidden size.

Under tensor parallelism, attention and MLPs yield this rank's term of a sum.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeAlias

from hpu_runner.forward_meta.meta import ForwardMeta
from hpu_runner.ops.contract import Backend, PassOp, RowOp
from hpu_runner.ops.groups import Group, Ranks
from hpu_runner.ops.specs import AttentionSpec, ExpertsSpec, LatentAttentionSpec, MlpSpec, NormSpec

if TYPE_CHECKING:
    from paddle import Tensor

# The hidden state [T, H] as two terms, which the next `add_norm` adds in the launch that norms it.
# The second is None where the first is all of it.
Hidden: TypeAlias = "tuple[Tensor, Tensor | None]"
Block: TypeAlias = "Callable[[Tensor, Tensor | None, ForwardMeta], Hidden]"


class BlockSpec(Protocol):
    """The weights of one block, and their wiring. An architecture may bring its own."""

    def build(self, backend: Backend, ranks: Ranks) -> Block:
        """Make the ops. The block must not hold on to the spec, or its file stays mapped."""


@dataclass(frozen=True)
class PreNormBlock:
    """Norm, attention, norm, feed-forward, each half added to the residual."""

    attention_norm: NormSpec
    attention: AttentionSpec | LatentAttentionSpec
    mlp_norm: NormSpec
    mlp: MlpSpec | None  # beside `experts`, the shared experts
    experts: ExpertsSpec | None = None

    def build(self, backend: Backend, ranks: Ranks) -> Block:
        attention_norm, mlp_norm = map(backend.add_norm, (self.attention_norm, self.mlp_norm))
        attention, total = attention_op(self.attention, backend), sum_over(ranks.tensor, backend)
        mlp = feed_forward(self.mlp, self.experts, backend, ranks)

        def block(x: Tensor, residual: Tensor | None, meta: ForwardMeta) -> Hidden:
            x, residual = attention_norm(x, residual)
            x, residual = mlp_norm(total(attention(x, meta)), residual)
            return mlp(x), residual

        return block


@dataclass(frozen=True)
class PostNormBlock:
    """Attention and an MLP, each added to its input and then normed, as in BERT. For one rank."""

    attention: AttentionSpec
    attention_norm: NormSpec
    mlp: MlpSpec
    mlp_norm: NormSpec

    def build(self, backend: Backend, ranks: Ranks) -> Block:
        attention_norm, mlp_norm = map(backend.add_norm, (self.attention_norm, self.mlp_norm))
        attention, mlp = backend.attention(self.attention), backend.mlp(self.mlp)

        def block(x: Tensor, residual: Tensor | None, meta: ForwardMeta) -> Hidden:
            x = x if residual is None else backend.add(x, residual)
            x, _ = attention_norm(attention(x, meta), x)
            x, _ = mlp_norm(mlp(x), x)
            return x, None

        return block


def attention_op(spec: AttentionSpec | LatentAttentionSpec, backend: Backend) -> PassOp:
    """The op of an attention block of either kind."""
    if isinstance(spec, LatentAttentionSpec):
        return backend.latent_attention(spec)
    return backend.attention(spec)


def sum_over(group: Group, backend: Backend) -> RowOp:
    """The op that adds up the ranks' terms."""
    return backend.all_reduce(group) if group.size > 1 else lambda x: x


def feed_forward(
    mlp: MlpSpec | None, experts: ExpertsSpec | None, backend: Backend, ranks: Ranks
) -> RowOp:
    """An MLP, routed experts or both, summed over the ranks in as few collectives as can be."""
    total = sum_over(ranks.tensor, backend)
    if experts is None:
        assert mlp is not None
        dense = backend.mlp(mlp)
        return lambda x: total(dense(x))

    routed = backend.experts(experts)
    shared = None if mlp is None else backend.mlp(mlp)
    if ranks.data.size > 1:  # other ranks hold experts for these tokens, and have their own too
        summed = backend.across_ranks(routed, ranks.data, ranks.world)
        return summed if shared is None else lambda x: backend.add(summed(x), total(shared(x)))
    if shared is None:
        return lambda x: total(routed(x))
    return lambda x: total(backend.add(routed(x), shared(x)))
