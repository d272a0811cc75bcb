"""A decoder-only transformer. Under tensor parallelism each op yields this rank's term of a sum."""

from __future__ import annotations

from typing import Any

from paddle import Tensor, nn

from hpu_runner.forward_meta.meta import ForwardMeta
from hpu_runner.models.architectures.base import BlockSpec, DecoderOnly
from hpu_runner.models.base import Model
from hpu_runner.ops.contract import Backend, RowOp
from hpu_runner.ops.groups import Group, Ranks


def _sum_over(group: Group, backend: Backend) -> RowOp:
    return backend.all_reduce(group) if group.size > 1 else lambda x: x


def feed_forward(spec: BlockSpec, backend: Backend, ranks: Ranks) -> RowOp:
    """An MLP, routed experts or both, summed over the ranks in as few collectives as can be."""
    total = _sum_over(ranks.tensor, backend)
    if spec.experts is None:
        assert spec.mlp is not None
        mlp = backend.mlp(spec.mlp)
        return lambda x: total(mlp(x))

    routed = backend.experts(spec.experts)
    shared = None if spec.mlp is None else backend.mlp(spec.mlp)
    if ranks.data.size > 1:  # other ranks hold experts for these tokens, and have their own too
        summed = backend.across_ranks(routed, ranks.data, ranks.world)
        return summed if shared is None else lambda x: backend.add(summed(x), total(shared(x)))
    if shared is None:
        return lambda x: total(routed(x))
    return lambda x: total(backend.add(routed(x), shared(x)))


class Block(nn.Layer):
    """Norm, attention, norm, feed-forward. Each norm first adds its input to the residual."""

    def __init__(self, spec: BlockSpec, backend: Backend, ranks: Ranks) -> None:
        super().__init__()
        self.attention_norm = backend.add_norm(spec.attention_norm)
        self.attention = backend.attention(spec.attention)
        self.total = _sum_over(ranks.tensor, backend)
        self.mlp_norm = backend.add_norm(spec.mlp_norm)
        self.mlp = feed_forward(spec, backend, ranks)

    def forward(
        self, x: Tensor, residual: Tensor | None, meta: ForwardMeta
    ) -> tuple[Tensor, Tensor]:
        x, residual = self.attention_norm(x, residual)
        x = self.total(self.attention(x, meta))
        x, residual = self.mlp_norm(x, residual)
        return self.mlp(x), residual


class Decoder(Model):
    def __init__(self, specs: DecoderOnly[Any], backend: Backend) -> None:
        super().__init__()
        ranks, depth = specs.ranks, specs.cache_shape().num_layers
        # The largest tensors go first: each is in memory twice while it is packed.
        self.embedding = backend.embedding(specs.embedding())
        head = specs.head()
        self.head = self.embedding.tied_head() if head is None else backend.head(head)
        del head
        self.total = _sum_over(ranks.tensor, backend)
        self.blocks = nn.LayerList([Block(specs.block(i), backend, ranks) for i in range(depth)])
        self.norm = backend.add_norm(specs.final_norm())
        self.gather_vocab: RowOp | None = None
        if ranks.tensor.size > 1:
            self.gather_vocab = backend.gather_vocab(ranks.tensor, specs.config.vocab_size)

    def forward(self, ids_remove_padding: Tensor, forward_meta: ForwardMeta) -> Tensor:
        x, residual = self.total(self.embedding(ids_remove_padding, forward_meta)), None
        for block in self.blocks:
            x, residual = block(x, residual, forward_meta)
        return self.norm(x, residual)[0]

    def compute_logits(self, rows: Tensor) -> Tensor:
        logits = self.head(rows)
        return logits if self.gather_vocab is None else self.gather_vocab(logits)
