"""A decoder-only transformer."""

from __future__ import annotations

from collections.abc import Sequence

from paddle import Tensor

from hpu_runner.forward_meta.meta import ForwardMeta
from hpu_runner.models.base import Model
from hpu_runner.models.blocks import Block
from hpu_runner.ops.contract import AddNorm, PassOp, RowOp


class Decoder(Model):
    """An embedding, blocks and a last norm, then a head that makes logits, or a classifier."""

    def __init__(
        self,
        embedding: PassOp,
        blocks: Sequence[Block],
        norm: AddNorm,
        head: RowOp | None,
        classifier: RowOp | None = None,
    ) -> None:
        super().__init__()
        self.embedding, self.blocks, self.norm, self.head = embedding, blocks, norm, head
        self.classifier = classifier

    def forward(self, ids_remove_padding: Tensor, forward_meta: ForwardMeta) -> Tensor:
        x, residual = self.embedding(ids_remove_padding, forward_meta), None
        for block in self.blocks:
            x, residual = block(x, residual, forward_meta)
        return self.norm(x, residual)[0]

    def compute_logits(self, rows: Tensor) -> Tensor:
        assert self.head
        return self.head(rows)

    def finish_pooled(self, rows: Tensor) -> Tensor:
        return rows if self.classifier is None else self.classifier(rows)
