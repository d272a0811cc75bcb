"""ForwardMeta: where each token of a pass sits, and which KV blocks it reads and writes.

A pass has one flat token axis, `[prefill part | decode part]`. Prefill rows are prefill chunks,
packed end to end; decode rows are single tokens. Each part's padding follows its real tokens.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hpu_runner.forward_meta.shapes import StepShape

if TYPE_CHECKING:
    from paddle import Tensor

Ints = NDArray[np.int32]
Indices = NDArray[np.intp]  # for host tables: NumPy indexes several times faster with these
Floats = NDArray[np.float32]


@dataclass(slots=True)
class Part:
    """The prefill or the decode rows of a pass. b: real rows. All arrays are contiguous.

    Row r runs positions `context_lens[r]` up to `context_lens[r] + token_counts[r]`. Its position
    p lives in block `block_list[block_starts[r] + p // block_size]`. No row's blocks cross a
    multiple of `strip`.
    """

    batch_ids: Ints  # [b] each row's slot in the shared inputs
    token_starts: Ints  # [b] each row's first token, counted from the start of this part
    token_counts: Ints  # [b] all ones in the decode part
    context_lens: Ints  # [b] positions already in the cache
    source_lens: Ints  # [b] leading positions that are a source text (see `Span`), else 0
    block_starts: Ints  # [b]
    block_counts: Ints  # [b] blocks up to the row's last position in this pass
    block_list: Ints  # [strips * strip] blocks to read; padding names the pad block
    block_indices: Ints  # blocks written, row by row; a padded decode row names the pad block
    strip: int  # the bucket's size of block list
    num_tokens: int  # padding included; 0 if the part is absent
    total_batch: int  # rows, padding included (packed prefill rows are padded in tokens alone)


@dataclass(slots=True)
class ForwardMeta:
    """T: tokens of both parts, padding included. A part may be nothing but padding."""

    prefill: Part
    decode: Part
    token_ids: Ints  # [T] padding holds 0, and so does a token that `feed_rows` supplies
    positions: Ints  # [T] padding holds 0
    cache_slots: Ints  # [T] block * block_size + offset; padding points into the pad block
    seq_lens_encoder: Ints  # [max_num_seqs] this pass's chunk length by slot, else 0
    token_types: Ints | None = None  # [T] segment ids; None is all zeros
    # [decode.num_tokens] the row of the previous step's first `OutputRows` whose sampled token,
    # still on the device, is this row's input; -1 where `token_ids` has it. None is all -1.
    feed_rows: Ints | None = None

    # `Backend.upload` fills these two.
    ids_remove_padding: Tensor = field(init=False, repr=False)  # [T] int32
    device: Any = field(default=None, repr=False)  # whatever the back end's own ops need

    @property
    def shape(self) -> StepShape:
        prefill, decode = self.prefill, self.decode
        return StepShape(prefill.num_tokens, prefill.strip, decode.num_tokens, decode.strip)

    @property
    def total_batch_encoder(self) -> int:
        return self.prefill.total_batch

    @property
    def total_batch_decoder(self) -> int:
        return self.decode.total_batch

    @property
    def batch_ids_encoder(self) -> Ints:
        return self.prefill.batch_ids

    @property
    def batch_ids_decoder(self) -> Ints:
        return self.decode.batch_ids
