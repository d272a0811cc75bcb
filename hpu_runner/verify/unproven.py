"""What the `hpu` back end relies on, and the simulator grants, without proof from the vendor."""

from __future__ import annotations

from collections.abc import Iterable

_ALWAYS = (
    "several writes to one slot of the pad block, in one op, harm nothing else",
    "index_copy_ writes single tokens and single numbers as it writes whole blocks",
    "prefill attention obeys a mask that is not causal, as one for packed rows is",
    "a decode entry with group B and an all-zero mapping row adds nothing to any row",
    "argmax returns the first of equal values",
    "less_than is false for a NaN, and sum keeps one",
    "a row of NaN in argmax, topk or expert routing harms no other row",
    "cumsum runs along the middle axis, whose number is the same in Synapse's order",
    "experts outside experts_min to experts_max add nothing",
    "cast reads uint8 as unsigned, also through a view of an int32 tensor",
    "a tensor may start off a 128-byte boundary",
)
_FP8 = (
    "the fused ops' conversion to FP8 saturates at 240, and keeps a NaN",
    "a tensor of bytes can be viewed as FP8",
    "the scale of an FP8 expert's inner values is a descale, as FastDeploy passes it",
)


def unproven(block_size: int, head_sizes: Iterable[int], has_fp8: bool = False) -> list[str]:
    sizes = [
        f"attention compiles for head size {size} (the vendor tests 128 alone)"
        for size in head_sizes
        if size != 128
    ]
    if block_size not in (64, 128):
        sizes.append(
            f"decode attention compiles for block size {block_size} (the vendor tests 64 and 128)"
        )
    return [*sizes, *_ALWAYS, *_FP8 * has_fp8]
