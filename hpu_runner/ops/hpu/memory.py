"""The card's memory, and how much the largest step needs: an estimate, from the ops' sizes."""

from __future__ import annotations

import ctypes
import struct
from dataclasses import dataclass, field

import paddle

from hpu_runner.forward_meta.buckets.plan import (
    most_decode_rows,
    widest_decode_strip,
    widest_prefill_strip,
    widest_shared_strip,
)
from hpu_runner.forward_meta.shapes import MOST_PAIRS, Limits
from hpu_runner.ops.hpu.scoring import needs_composing
from hpu_runner.ops.specs import AttendSpec, Span

_GAUDI2_MEMORY = int(94.62 * 2**30)  # what Synapse offers of its 96 GiB
# The recipes themselves, and the small ones' workspace, get this share. FastDeploy allows the same.
RECIPES_SHARE = 1 / 128
_MEMORY_STATS = "_ZN3phi13DeviceManager11MemoryStatsERKNS_5PlaceEPmS4_"
_MOST_SEGMENTS = 16  # in a tile of the derived plan


def card_memory(place: paddle.CustomPlace) -> int:
    """The bytes that the plugin reports to Paddle, once a tensor is on the card.

    Python has no call for them, so this calls Paddle's C++, with a `Place` laid out as in 3.3 for
    the only plugin. A wrong one would end the process, so elsewhere the card counts as a Gaudi 2.
    """
    alone = paddle.device.get_all_custom_device_type() == [place.get_device_type()]
    if not (alone and paddle.__version__.startswith("3.3.")):
        return _GAUDI2_MEMORY
    total, free = ctypes.c_size_t(), ctypes.c_size_t()
    packed = struct.pack("bbQ", place.get_device_id(), 9, 1)
    ctypes.CDLL("libphi_core.so")[_MEMORY_STATS](packed, ctypes.byref(total), ctypes.byref(free))
    return total.value or _GAUDI2_MEMORY


@dataclass
class StepMemory:
    """A step's memory. Each figure is the most bytes that any op made so far needs at once."""

    limits: Limits
    activations: int = 0
    attention: int = 0
    workspace: int = 0  # outside Paddle's allocator, and shared by all recipes
    logits: int = 0
    masks: dict[int, int] = field(default_factory=dict)  # by cache group; they add up
    copies: int = 1  # under data parallelism the experts see the tokens of this many ranks

    @property
    def total(self) -> int:
        attention = self.attention + sum(self.masks.values())
        return self.copies * self.activations + attention + self.workspace + self.logits

    def note_width(self, width: int) -> None:
        """An op has this many values for each token: about four float32 copies are alive."""
        tokens = self.limits.max_num_batched_tokens + most_decode_rows(self.limits)
        self.note_bytes(tokens * width * 4 * 4)

    def note_bytes(self, count: int) -> None:
        """An op holds this much while it runs."""
        self.activations = max(self.activations, count)

    def note_vocabulary(self, size: int) -> None:
        """The sampler holds up to eight float32 arrays like the logits."""
        self.logits = max(self.logits, self.limits.max_output_rows * size * 4 * 8)

    def note_attention(self, spec: AttendSpec, *, fused: bool, in_fp8: bool = False) -> None:
        """Count an attention op. If `fused`, it holds no scores unless it has to be composed."""
        plain, wide = not fused or needs_composing(spec), spec.position_bias is not None
        limits, heads = self.limits, spec.num_heads
        tokens, rows = limits.max_num_batched_tokens, most_decode_rows(limits)
        tile_keys = prefill_keys = widest_prefill_strip(limits, tokens) * limits.block_size
        entries = widest_decode_strip(limits, rows)
        decode_keys = entries * limits.block_size
        # The masks of all a step's tiles are alive at once, each rounded up to a power of two.
        masked = tokens * prefill_keys
        if wide or spec.span is Span.SOURCE:
            masked += rows * decode_keys
            tile_keys = max(prefill_keys, decode_keys)
        pairs = min(max(masked, tokens**2), max(MOST_PAIRS, tile_keys))  # in one launch
        tile_keys = max(tile_keys, min(_MOST_SEGMENTS * prefill_keys, pairs // 128))
        per_key = (1 if spec.latent_dim else 2) * spec.num_kv_heads * spec.head_dim * 2
        if wide:  # float32 copies of the keys, a bias for each head, and three arrays of scores
            held = 5 * tile_keys * per_key + (masked + 3 * pairs) * heads * 4
        elif plain:  # the keys twice, three arrays of scores, and what paged decode maps
            mapped = entries * heads * (2 * spec.head_dim + rows) * 2
            paged = decode_keys * (2 * per_key + 3 * heads * 2) + mapped
            held = max(2 * tile_keys * per_key + 3 * pairs * heads * 2, paged)
        else:
            held = max(tile_keys, widest_shared_strip(limits) * limits.block_size) * per_key
            self.workspace = max(self.workspace, pairs * 2 * heads, decode_keys * per_key)
        if spec.cache_maxima and not in_fp8:  # what is read is cast, and then descaled
            held += 3 * max(tile_keys, decode_keys * plain) * per_key // 2
        self.attention = max(self.attention, held)
        if spec.window:
            masked = min(masked, tokens * 2 * (spec.window + tokens + limits.block_size))
        self.masks[spec.cache_group] = max(self.masks.get(spec.cache_group, 0), masked * 3 * 2)
        self.note_width((heads + 2 * spec.num_kv_heads) * spec.head_dim)
