"""Refusals: what a card's graph compiler would refuse, or worse, let pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

from hpu_runner.errors import DeviceError
from hpu_runner.ops.sim.arrays import I32, I64, Array, Dtype
from hpu_runner.ops.sim.figures import TENSORS_IN_A_LAUNCH


class RefusedError(Exception):
    """An op's reason for not running. Whoever called the op adds its name."""

    def naming(self, op: str) -> DeviceError:
        return DeviceError(f"the simulated card refuses {op}: {self}")


def refuse(reason: str) -> NoReturn:
    raise RefusedError(reason)


def check_tensor_count(count: int) -> None:
    if count > TENSORS_IN_A_LAUNCH:
        refuse(f"its {count} tensors overrun the plugin's array of {TENSORS_IN_A_LAUNCH}")


def check_addresses(addresses: Sequence[int]) -> None:
    if len(set(addresses)) < len(addresses):
        refuse("two arguments start at one address, and its graph would take them for one")


def check_index(name: str, index: Array, size: int) -> None:
    """The card checks no index, and what it does with a negative one is unknown."""
    if index.dtype not in (I32, I64):
        refuse(f"{name} must be int32 or int64, not {index.dtype}")
    if index.size and not 0 <= index.min() <= index.max() < size:
        wrong = index[(index < 0) | (index >= size)].flat[0]
        refuse(f"{name} holds {wrong}, which is outside 0 to {size - 1}")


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
