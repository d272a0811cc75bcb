"""An encoder that runs once a request, and a decoder that reads its output from the KV cache."""

from __future__ import annotations

from paddle import Tensor, nn

from hpu_runner.forward_meta.meta import ForwardMeta
from hpu_runner.models.architectures.t5 import T5
from hpu_runner.models.base import Model
from hpu_runner.models.layers.decoder import Block
from hpu_runner.ops.contract import Backend


class CrossBlock(Block):
    """A block with attention to the source between its two halves."""

    def __init__(self, specs: T5, index: int, backend: Backend) -> None:
        super().__init__(specs.decoder_block(index), backend, specs.ranks)
        cross = specs.cross_attention(index)
        self.cross_norm = backend.add_norm(cross.norm)
        self.cross_attention = backend.attention(cross.attention)
        self.cache_source = backend.cache_writer(cross.source, cross.attention.cache_layer)

    def forward(
        self, x: Tensor, residual: Tensor | None, meta: ForwardMeta
    ) -> tuple[Tensor, Tensor]:
        x, residual = self.attention_norm(x, residual)
        x, residual = self.cross_norm(self.attention(x, meta), residual)
        x, residual = self.mlp_norm(self.cross_attention(x, meta), residual)
        return self.mlp(x), residual


class EncoderDecoder(Model):
    def __init__(self, specs: T5, backend: Backend) -> None:
        super().__init__()
        config = specs.config
        self.embedding = backend.embedding(specs.embedding())
        head = specs.head()
        self.head = self.embedding.tied_head() if head is None else backend.head(head)
        del head
        self.encoder = nn.LayerList(
            [Block(specs.encoder_block(i), backend, specs.ranks) for i in range(config.num_layers)]
        )
        self.encoder_norm = backend.add_norm(specs.encoder_norm())
        self.decoder = nn.LayerList(
            [CrossBlock(specs, i, backend) for i in range(config.decoder_layers)]
        )
        self.decoder_norm = backend.add_norm(specs.decoder_norm())

    def encode(self, ids_remove_padding: Tensor, forward_meta: ForwardMeta) -> Tensor:
        x, residual = self.embedding(ids_remove_padding, forward_meta), None
        for block in self.encoder:
            x, residual = block(x, residual, forward_meta)
        x, _ = self.encoder_norm(x, residual)
        for block in self.decoder:
            x = block.cache_source(x, forward_meta)
        return x

    def forward(self, ids_remove_padding: Tensor, forward_meta: ForwardMeta) -> Tensor:
        x, residual = self.embedding(ids_remove_padding, forward_meta), None
        for block in self.decoder:
            x, residual = block(x, residual, forward_meta)
        return self.decoder_norm(x, residual)[0]

    def compute_logits(self, rows: Tensor) -> Tensor:
        return self.head(rows)
