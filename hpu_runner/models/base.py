"""What the runner calls on a model. T: tokens in a pass. R: output rows."""

from __future__ import annotations

import paddle
from paddle import Tensor

from hpu_runner.forward_meta.meta import ForwardMeta


class Model(paddle.nn.Layer):
    """Wires a back end's ops together, and does no arithmetic of its own."""

    def forward(self, ids_remove_padding: Tensor, forward_meta: ForwardMeta) -> Tensor:
        """[T] int32 -> [T, hidden], after the last norm."""
        raise NotImplementedError

    def compute_logits(self, rows: Tensor) -> Tensor:
        """[R, hidden] -> [R, vocab_size] float32. For the job "generate"."""
        raise NotImplementedError

    def encode(self, ids_remove_padding: Tensor, forward_meta: ForwardMeta) -> Tensor:
        """Run source texts, and cache their cross-attention keys and values. Encoder-decoders."""
        raise NotImplementedError

    def finish_pooled(self, rows: Tensor) -> Tensor:
        """[R, hidden] -> embeddings [R, hidden] or scores [R, 1]. For the pooling jobs."""
        return rows
