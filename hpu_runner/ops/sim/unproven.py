"""What the simulator lets pass although neither the vendor's source nor its tests settle it."""

from __future__ import annotations

PAD_WRITES = "several writes to one slot of the pad block, in one op, harm nothing else"
SPARE_GROUP = "a decode entry with group B and an all-zero mapping row adds nothing to any row"
FIRST_OF_EQUALS = "argmax returns the first of equal values"
NAN_ROWS = "a row of NaN in argmax, topk or expert routing harms no other row"
MIDDLE_AXIS = "cumsum runs along the middle axis, whose number is the same in Synapse's order"
OTHER_RANKS_EXPERTS = "experts outside experts_min to experts_max add nothing"
UNALIGNED = "a tensor may start off a 128-byte boundary"
ALWAYS = (
    *(PAD_WRITES, SPARE_GROUP, FIRST_OF_EQUALS, NAN_ROWS),
    *(MIDDLE_AXIS, OTHER_RANKS_EXPERTS, UNALIGNED),
)


def of_head_size(head_dim: int) -> list[str]:
    tested = "the vendor tests 128 alone"
    return [] if head_dim == 128 else [f"attention compiles for head size {head_dim} ({tested})"]


def of_block_size(block_size: int) -> list[str]:
    if block_size in (64, 128):
        return []
    return [f"decode attention compiles for block size {block_size} (the vendor tests 64 and 128)"]
