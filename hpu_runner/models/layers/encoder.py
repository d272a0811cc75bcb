"""An encoder whose norms come after each residual sum, as BERT's do."""

from __future__ import annotations

from paddle import Tensor, nn

from hpu_runner.forward_meta.meta import ForwardMeta
from hpu_runner.models.architectures.base import BlockSpec
from hpu_runner.models.architectures.bert import Bert
from hpu_runner.models.base import Model
from hpu_runner.models.layers.decoder import feed_forward
from hpu_runner.ops.contract import Backend
from hpu_runner.ops.groups import Ranks


class PostNormBlock(nn.Layer):
    def __init__(self, spec: BlockSpec, backend: Backend, ranks: Ranks) -> None:
        super().__init__()
        self.attention = backend.attention(spec.attention)
        self.attention_norm = backend.add_norm(spec.attention_norm)
        self.mlp = feed_forward(spec, backend, ranks)
        self.mlp_norm = backend.add_norm(spec.mlp_norm)

    def forward(self, x: Tensor, meta: ForwardMeta) -> Tensor:
        x, _ = self.attention_norm(self.attention(x, meta), x)
        x, _ = self.mlp_norm(self.mlp(x), x)
        return x


class Encoder(Model):
    def __init__(self, specs: Bert, backend: Backend) -> None:
        super().__init__()
        depth = specs.config.num_hidden_layers
        self.embedding = backend.embedding(specs.embedding())
        self.norm = backend.add_norm(specs.embedding_norm())
        self.blocks = nn.LayerList(
            [PostNormBlock(specs.block(i), backend, specs.ranks) for i in range(depth)]
        )
        classifier = specs.classifier()
        self.classifier = None if classifier is None else backend.mlp(classifier)

    def forward(self, ids_remove_padding: Tensor, forward_meta: ForwardMeta) -> Tensor:
        x, _ = self.norm(self.embedding(ids_remove_padding, forward_meta))
        for block in self.blocks:
            x = block(x, forward_meta)
        return x

    def finish_pooled(self, rows: Tensor) -> Tensor:
        return rows if self.classifier is None else self.classifier(rows)
