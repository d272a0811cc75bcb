"""What the graph compiler would refuse, or worse, let pass."""

from __future__ import annotations

from hpu_runner.ops.sim.arrays import Array, Dtype
from hpu_runner.ops.sim.card import refuse


def expect(name: str, x: Array | None, dtype: Dtype, *shapes: tuple[int, ...]) -> None:
    """`x`, if it is given, has this dtype and one of these shapes."""
    if x is not None and (x.dtype != dtype or x.shape not in shapes):
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        refuse(f"{name} must be {dtype} {wanted}, not {x.dtype} {list(x.shape)}")


def expect_rank(name: str, x: Array, rank: int, *dtypes: Dtype) -> None:
    if dtypes and x.dtype not in dtypes:
        refuse(f"{name} must be {' or '.join(map(str, dtypes))}, not {x.dtype}")
    if x.ndim != rank:
        refuse(f"{name} must have rank {rank}, not shape {list(x.shape)}")


def expect_no_scales(*scales: Array | None) -> None:
    if any(scale is not None for scale in scales):
        refuse("FP8 is not simulated")
