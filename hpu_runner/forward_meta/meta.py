"""ForwardMeta: where each token of a pass sits, and which KV blocks it reads and writes.

A pass is one run of the model over a flat token axis, `[prefill part | decode part]`. Prefill rows
are chunks of prompts, packed end to end. Each part's padding follows its real tokens.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpu_runner.forward_meta.shapes import StepShape, Tile

if TYPE_CHECKING:
    from paddle import Tensor

Ints = NDArray[np.int32]
Indices = NDArray[np.intp]  # for host tables: NumPy indexes several times faster with these
Floats = NDArray[np.float32]
Bools = NDArray[np.bool_]


@dataclass(slots=True)
class BlockView:
    """The blocks that a part's rows use in one cache group. b: real rows.

    Position p of row r is in `block_list[block_starts[r] + p // block_size - first_columns[r]]`.
    The list is the strips of `tiles`, end to end. A run is those of a row's tokens that share a
    strip, which lists the row's blocks for them. So a row in several runs is listed several times.
    """

    block_starts: Ints  # [b]
    block_counts: Ints  # [b] blocks listed, up to the row's last position in this pass
    block_list: Ints  # blocks to read; padding names the pad block
    block_indices: Ints  # blocks written, row by row; a padded decode row names the pad block
    tiles: Sequence[Tile]
    run_starts: Ints  # [runs] as `block_starts`
    run_tokens: Ints  # [runs] they add up to the part's real tokens
    # [b] blocks left out at the row's start, which lie before a sliding window; None is all zeros
    first_columns: Ints | None = None


class SharedTile(NamedTuple):
    """Decode rows that attend over one list of their blocks, padded to a strip of W."""

    rows: Indices  # [b] of the part
    blocks: Ints  # [at most W] no two alike
    opened: Ints  # [b, W] how many of each block's slots a row sees


class Sharing(NamedTuple):
    """A decode part's blocks, arranged so that a back end can read shared prefixes once."""

    tiles: Sequence[SharedTile]
    rest: Part  # the other rows, whose `token_starts` say which they are


@dataclass(slots=True)
class Part:
    """The prefill or the decode rows of a pass. b: real rows. All arrays are contiguous.

    Row r runs positions `context_lens[r]` up to `context_lens[r] + token_counts[r]`.
    """

    slots: Ints  # [b] each row's request
    token_starts: Ints  # [b] each row's first token, counted from the start of this part
    token_counts: Ints  # [b] in the decode part 1, and with exact sizes also the row's drafts
    context_lens: Ints  # [b] positions already in the cache
    source_lens: Ints  # [b] leading positions that are a source text (see `Span`), else 0
    blocks: tuple[BlockView, ...]  # by cache group
    strip: int  # the longest in the block list
    num_tokens: int  # padding included; 0 if the part is absent
    total_batch: int  # rows, padding included (packed prefill rows are padded in tokens alone)
    sharing: Sharing | None = None


@dataclass(slots=True)
class ForwardMeta:
    """The inputs of one pass. A part may be nothing but padding.

    T: tokens of both parts, padding included. G: cache groups.
    """

    prefill: Part
    decode: Part
    token_ids: Ints  # [T] padding holds 0, and so does a token that `feed_rows` supplies
    positions: Ints  # [T] padding holds 0
    cache_slots: Ints  # [G, T] block * block_size + offset; padding points into the pad block
    seq_lens_encoder: Ints  # [max_num_seqs] this pass's chunk length by slot, else 0
    token_types: Ints | None = None  # [T] segment ids; None is all zeros
    # [T] the row of the last output that `feeds` whose token, still on the device, belongs here;
    # -1 where `token_ids` has it. None is all -1.
    feed_rows: Ints | None = None
    adapter_seats: Ints | None = None  # [T] the seat of each token's adapter, or -1; None is all -1

    # `Backend.upload` fills these two.
    ids_remove_padding: Tensor = field(init=False, repr=False)  # [T] int32
    device: Any = field(default=None, repr=False)  # whatever the back end's own ops need

    @property
    def shape(self) -> StepShape:
        prefill, decode = self.prefill, self.decode
        return StepShape(prefill.num_tokens, prefill.strip, decode.num_tokens, decode.strip)

    def set_adapter_seats(self, by_slot: Ints) -> None:
        """Give each real token the seat of its request."""
        self.adapter_seats = np.full_like(self.token_ids, -1)
        for part, at in ((self.prefill, 0), (self.decode, self.prefill.num_tokens)):
            real = np.repeat(by_slot[part.slots], part.token_counts)
            self.adapter_seats[at : at + len(real)] = real

    # FastDeploy's names, in which prefill is "encoder" and decode is "decoder".

    @property
    def total_batch_encoder(self) -> int:
        return self.prefill.total_batch

    @property
    def total_batch_decoder(self) -> int:
        return self.decode.total_batch

    @property
    def batch_ids_encoder(self) -> Ints:
        return self.prefill.slots

    @property
    def batch_ids_decoder(self) -> Ints:
        return self.decode.slots
