"""An encoder that runs once a request, and a decoder that reads its output from the KV cache."""

from __future__ import annotations

from collections.abc import Sequence

from paddle import Tensor

from hpu_runner.forward_meta.meta import ForwardMeta
from hpu_runner.models.blocks import Block
from hpu_runner.models.layers.decoder import Decoder
from hpu_runner.ops.contract import AddNorm, PassOp, RowOp


class EncoderDecoder(Decoder):
    """A decoder, and an encoder with the same embedding whose output `cache_writers` store."""

    def __init__(
        self,
        embedding: PassOp,
        encoder_blocks: Sequence[Block],
        encoder_norm: AddNorm,
        cache_writers: Sequence[PassOp],
        blocks: Sequence[Block],
        norm: AddNorm,
        head: RowOp,
    ) -> None:
        super().__init__(embedding, blocks, norm, head)
        self.encoder_blocks, self.encoder_norm = encoder_blocks, encoder_norm
        self.cache_writers = cache_writers

    def encode(self, ids_remove_padding: Tensor, forward_meta: ForwardMeta) -> Tensor:
        x, residual = self.embedding(ids_remove_padding, forward_meta), None
        for block in self.encoder_blocks:
            x, residual = block(x, residual, forward_meta)
        x, _ = self.encoder_norm(x, residual)
        for write in self.cache_writers:
            x = write(x, forward_meta)
        return x
