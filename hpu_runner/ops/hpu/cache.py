"""The paged KV cache. P: blocks, the pad block included. Z: block size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from hpu_runner.errors import ConfigError, DeviceError
from hpu_runner.forward_meta.meta import Ints
from hpu_runner.forward_meta.shapes import Limits
from hpu_runner.ops.cache_layout import CacheLayout
from hpu_runner.ops.hpu import fp8
from hpu_runner.ops.hpu.device import Device, Field, Packet, bfloat16
from hpu_runner.ops.specs import AttendSpec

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

    def __init__(self, device: Device, limits: Limits, *, is_fp8: bool = False) -> None:
        self.device, self.limits, self.block_size = device, limits, limits.block_size
        self.layers: list[Layer] = []
        self.pad_block, self._copies, self.is_fp8 = 0, 2, is_fp8
        self.scales: dict[tuple[int, int], fp8.CacheScales] = {}  # by group and layer, for FP8

    def note_layer(self, spec: AttendSpec) -> None:
        if self.is_fp8 != (spec.cache_maxima is not None):
            raise ConfigError("an FP8 KV cache and its scales go together")
        if spec.cache_maxima:
            scales = fp8.CacheScales(self.device, spec.cache_maxima)
            self.scales[spec.cache_group, spec.cache_layer] = scales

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
                    "uint8" if self.is_fp8 else "bfloat16",  # `full` has no FP8
                    device=self.device.place,
                )
                blocks = blocks.view(fp8.FP8) if self.is_fp8 else blocks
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

    def write(self, group: int, layer: int, index: Tensor, keys_values: Tensor) -> Tensor:
        """Cache `keys_values`, which holds [2, n, Nk, D] in any shape, and return them as kept."""
        slots = self.layers[layer].slots
        if self.is_fp8 and keys_values.dtype != fp8.FP8:
            keys_values = self.scales[group, layer].narrow(keys_values)
        self.device.vendor.index_copy_(slots, index, keys_values.reshape([-1, *slots.shape[1:]]), 0)
        return keys_values

    def widened(self, group: int, layer: int, kept: Tensor) -> Tensor:
        """What `write` or `read` returned, as bfloat16."""
        return self.scales[group, layer].widen(kept) if self.is_fp8 else kept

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
        values = np.full(shape, value, np.float32)
        contents = [self.device.upload(bfloat16(values))] * len(self.layers)
        if self.is_fp8:  # where groups share a page, under the scales of one of them
            by_page = {page: each.multipliers for (_, page), each in self.scales.items()}
            scaled = (values.reshape(2, -1) * by_page.get(at, 1) for at in range(len(contents)))
            contents = [fp8.put_codes(self.device, fp8.codes_of(x).reshape(shape)) for x in scaled]
        for target in targets:
            for layer, content in zip(self.layers, contents, strict=True):
                self.device.vendor.index_copy_(layer.blocks, target.tensor, content, 0)
        self.device.wait()
