"""The paged KV cache. P: blocks, the pad block included. Z: block size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from hpu_runner.errors import DeviceError
from hpu_runner.forward_meta.meta import Ints
from hpu_runner.forward_meta.shapes import Limits
from hpu_runner.ops.cache_layout import CacheLayout
from hpu_runner.ops.hpu.device import Device, Field, Packet, bfloat16

_COPIES_AT_ONCE = 8


class Layer(NamedTuple):
    """One page of every block: views of [2, P, Z, Nk, D], so a launch moves keys and values.

    Latents are both at once, so wherever a shape has that 2, theirs has 1.
    """

    keys: Tensor  # [P, Z, Nk, D]
    values: Tensor  # [P, Z, Nk, D]
    blocks: Tensor  # [2 * P, Z, Nk, D]
    # [2 * P * Z, 1, Nk, D]: blocks of one token, so the vendor's whole-block write can start
    # anywhere.
    slots: Tensor


class Cache:
    """A tensor for each page, which layer i of every group shares. So groups are of one shape."""

    def __init__(self, device: Device, limits: Limits) -> None:
        self.device, self.limits, self.block_size = device, limits, limits.block_size
        self.layers: list[Layer] = []
        self.pad_block, self._copies = 0, 2

    def allocate(self, layout: CacheLayout, num_blocks: int) -> None:
        self.layers, self.pad_block = [], num_blocks
        group = layout.groups[0]
        count, head = num_blocks + 1, [group.num_kv_heads, group.key_dim]
        self._copies = copies = 2 if group.value_dim else 1
        try:
            for _ in range(layout.num_pages):
                # Zeros, since the decode op would spread a NaN in a masked key to every row.
                blocks = paddle.full(
                    [copies * count, self.block_size, *head],
                    0.0,
                    "bfloat16",
                    device=self.device.place,
                )
                slots = blocks.reshape([-1, 1, *head])
                values = blocks[(copies - 1) * count :]
                self.layers.append(Layer(blocks[:count], values, blocks, slots))
        except (MemoryError, OSError) as error:
            self.layers = []
            raise DeviceError(
                f"the card has no room for {num_blocks} KV blocks; lower num_blocks"
            ) from error

    def block_index(self, blocks: Ints) -> Ints:
        """The rows of `Layer.blocks` for n blocks: [2 * n], the keys and then the values."""
        return np.concatenate([blocks, blocks + (self.pad_block + 1)][: self._copies])

    def slot_index(self, slots: Ints) -> Ints:
        """The rows of `Layer.slots` for n cache slots: [2 * n]."""
        values = slots + (self.pad_block + 1) * self.block_size
        return np.concatenate([slots, values][: self._copies])

    def write(self, layer: int, index: Tensor, keys_values: Tensor) -> None:
        """Cache `keys_values`, which holds [2, n, Nk, D] in any shape."""
        slots = self.layers[layer].slots
        self.device.vendor.index_copy_(slots, index, keys_values.reshape([-1, *slots.shape[1:]]), 0)

    def read(self, layer: int, index: Tensor, segments: int) -> Tensor:
        """The keys and values of n blocks for each segment: [2, segments, n * Z, Nk, D]."""
        blocks = paddle.index_select(self.layers[layer].blocks, index, axis=0)
        return blocks.reshape([self._copies, segments, -1, *blocks.shape[2:]])

    def request_copies(self, packet: Packet, copies: Ints) -> list[tuple[Field, Field]]:
        """Add block copies to the packet, in pieces of one size that the pad block fills up."""
        if not len(copies):
            return []
        spare = np.full((-len(copies) % _COPIES_AT_ONCE, 2), self.pad_block, np.int32)
        pieces = np.concatenate([copies, spare]).reshape(-1, _COPIES_AT_ONCE, 2)
        return [
            (packet.ints(self.block_index(piece[:, 0])), packet.ints(self.block_index(piece[:, 1])))
            for piece in pieces
        ]

    def copy(self, pieces: Sequence[tuple[Field, Field]]) -> None:
        for sources, targets in pieces:
            for layer in self.layers:
                content = paddle.index_select(layer.blocks, sources.tensor, axis=0)
                self.device.vendor.index_copy_(layer.blocks, targets.tensor, content, 0)

    def fill(self, blocks: Sequence[int], value: float) -> None:
        if not (len(blocks) and self.layers):
            return
        packet = Packet(self.device)
        targets = [packet.ints(self.block_index(np.array([block], np.int32))) for block in blocks]
        packet.send()
        shape = (self._copies, *self.layers[0].blocks.shape[1:])
        content = self.device.upload(bfloat16(np.full(shape, value, np.float32)))
        for target in targets:
            for layer in self.layers:
                self.device.vendor.index_copy_(layer.blocks, target.tensor, content, 0)
        self.device.wait()
