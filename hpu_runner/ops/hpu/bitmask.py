"""Apply a bitmask to [R, V] logits. The plugin has no shift, so each byte is looked up."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor

from hpu_runner.forward_meta.meta import Floats, Ints
from hpu_runner.ops.hpu.device import Packet


class Bitmask:
    """[R, W] words, as they join a packet. Its launches do not depend on what they allow."""

    def __init__(self, packet: Packet, words: Ints) -> None:
        self._device, self._words = packet.device, packet.ints(words)

    def apply(self, logits: Tensor) -> Tensor:
        rows, vocab = logits.shape
        table = self._device.constant("bans by byte", _bans_by_byte)
        index = self._words.bytes().cast("int32")
        bans = paddle.index_select(table, index).reshape([rows, -1])
        # Added, not selected, so that a NaN under the mask still fails its row.
        return paddle.add(logits, bans if bans.shape[1] == vocab else bans[:, :vocab])


def _bans_by_byte() -> Floats:
    """[256, 8] -inf for each bit that is 0."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return np.where(bits, 0, -np.inf).astype(np.float32)
