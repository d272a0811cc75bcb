"""An encoder whose blocks end in a norm, as BERT's do."""

from __future__ import annotations

from collections.abc import Sequence

from paddle import Tensor

from hpu_runner.forward_meta.meta import ForwardMeta
from hpu_runner.models.base import Model
from hpu_runner.models.blocks import Block
from hpu_runner.ops.contract import AddNorm, PassOp, RowOp


class Encoder(Model):
    """A normed embedding and blocks. It may have a classifier for the pooled rows."""

    def __init__(
        self, embedding: PassOp, norm: AddNorm, blocks: Sequence[Block], classifier: RowOp | None
    ) -> None:
        super().__init__()
        self.embedding, self.norm, self.blocks = embedding, norm, blocks
        self.classifier = classifier

    def forward(self, ids_remove_padding: Tensor, forward_meta: ForwardMeta) -> Tensor:
        x, _ = self.norm(self.embedding(ids_remove_padding, forward_meta))
        for block in self.blocks:
            x, _ = block(x, None, forward_meta)
        return x

    def finish_pooled(self, rows: Tensor) -> Tensor:
        return rows if self.classifier is None else self.classifier(rows)
