"""What the runner calls on a model. T: tokens in a pass. R: output rows."""

from __future__ import annotations

import paddle
from paddle import Tensor

from hpu_runner.forward_meta.meta import ForwardMeta


class Model(paddle.nn.Layer):
    """A back end's ops, wired together. It does no arithmetic of its own."""

    def forward(self, ids_remove_padding: Tensor, forward_meta: ForwardMeta) -> Tensor:
        """The hidden states after the last norm: [T] int32 -> [T, hidden]."""
        raise NotImplementedError

    def compute_logits(self, rows: Tensor) -> Tensor:
        """The logits, for the job "generate": [R, hidden] -> [R, vocab_size] float32."""
        raise NotImplementedError

    def encode(self, ids_remove_padding: Tensor, forward_meta: ForwardMeta) -> Tensor:
        """Run source texts, and cache their cross-attention keys and values. Encoder-decoders."""
        raise NotImplementedError

    def finish_pooled(self, rows: Tensor) -> Tensor:
        """A pooling job's results: [R, hidden] -> embeddings, or logits [R, labels]."""
        return rows
