"""Paddle's C interface for kernels: registering one, and reading and writing its arguments."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence
from ctypes import c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p
from typing import Any

from hpu_runner.ops.sim import plugin
from hpu_runner.ops.sim.arrays import (
    BF16,
    BOOL,
    F8,
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    U8,
    Array,
    Dtype,
    hollow,
    view,
)
from hpu_runner.ops.sim.checks import refuse

# Each dtype's number in the C interface, which registers kernels, and in C++. The first has no FP8,
# so uint16 stands in, and plugin.cc looks there.
_NUMBERS = {
    BOOL: (1, 1), U8: (2, 2), I8: (6, 3), I16: (7, 5), I32: (8, 7), I64: (9, 9),
    F16: (10, 15), F32: (11, 10), F64: (12, 11), BF16: (13, 16), F8: (3, 17),
}  # fmt: skip
_BY_NUMBER = {numbers[1]: dtype for dtype, numbers in _NUMBERS.items()}

# PD_KernelArgumentType
TENSOR, OPTIONAL_TENSOR, TENSOR_LIST = 1, 24, 25

_MOST_AXES = 9  # of a Paddle tensor
_NO_ADJUSTMENTS = ctypes.CFUNCTYPE(None, c_void_p, c_void_p)(lambda key, kernel: None)


class Phi:
    """Paddle's C functions. Tensors, scalars and contexts are passed as their addresses."""

    def __init__(self) -> None:
        library = ctypes.PyDLL("libphi_core.so")  # loaded by now, so its name is enough

        def function(name: str, result: Any, *arguments: Any) -> Any:
            return ctypes.PYFUNCTYPE(result, *arguments)((f"PD_{name}", library))

        def getter(name: str, result: Any, *arguments: Any) -> Any:
            """These may throw. They end in a pointer to a status, which may be null."""
            signature = ctypes.PYFUNCTYPE(result, c_void_p, c_void_p, *arguments, c_void_p)
            guarded = signature(("sim_guarded", plugin.load().library))
            return functools.partial(guarded, library[f"PD_{name}"])

        describe = ctypes.PYFUNCTYPE(None, c_void_p, c_void_p)
        self._describe = describe(("sim_describe", plugin.load().library))
        self._description = (c_int64 * (3 + _MOST_AXES))()
        self._stride = getter("TensorGetStride", c_int64, c_size_t)
        self._offset = getter("TensorGetOffset", c_size_t)
        self._count = getter("TensorGetElementCount", c_int64)
        self._set_shape = getter("TensorSetDims", None, c_int64, c_void_p)
        allocate = ctypes.PYFUNCTYPE(c_void_p, c_void_p, c_void_p, c_void_p, c_int)
        own = plugin.load().library
        self._allocate = functools.partial(allocate(("sim_guarded", own)), own["sim_allocate"])
        self._int_data = function("IntArrayGetDataPointer", _List, c_void_p)
        self.optional = function("OptionalTensorGetPointer", c_void_p, c_void_p)
        self.scalar = function("ScalarGetFloat64Data", c_double, c_void_p)
        self._register = function(
            "RegisterPhiKernel", None, c_char_p, c_char_p, c_int, c_int,
            *(c_size_t, c_void_p) * 3, c_void_p, c_void_p, c_void_p,
        )  # fmt: skip

    def register(
        self, name: str, dtype: Dtype, inputs: Sequence[int], outputs: int, address: int
    ) -> None:
        """Attributes go unnamed: only a static graph would need them, and the card runs none."""
        self._register(
            name.encode(), plugin.DEVICE_TYPE.encode(), _NUMBERS[dtype][0], 0,
            len(inputs), (c_int * len(inputs))(*inputs), 0, None,
            outputs, (c_int * outputs)(*[TENSOR] * outputs),
            _NO_ADJUSTMENTS, None, address,
        )  # fmt: skip

    def address(self, tensor: int) -> int:
        """Of the first element; 0 if there is none yet."""
        self._describe(tensor, self._description)
        return int(self._description[1])

    def array(self, tensor: int, *, strided: bool = False) -> tuple[Array, int]:
        """The tensor's memory, and its address."""
        dtype, address, shape = self._read(tensor)
        strides = None
        if strided:
            strides = [self._stride(tensor, i, None) * dtype.itemsize for i in range(len(shape))]
        return view(address, shape, dtype, strides), address

    def _read(self, tensor: int) -> tuple[Dtype, int, list[int]]:
        self._describe(tensor, self._description)
        number, address, rank, *sizes = self._description[:]
        if number not in _BY_NUMBER:
            refuse("its dtype is not simulated")
        return _BY_NUMBER[number], address, sizes[:rank]

    def offset(self, tensor: int) -> int:
        return int(self._offset(tensor, None))

    def ints(self, int_array: int) -> tuple[int, ...]:
        found = self._int_data(int_array)
        return tuple(view(found.data, [found.size], I64).tolist())

    def inferred(self, tensor: int) -> Array:
        """An output as Paddle expects it to be, with no values."""
        dtype, _, shape = self._read(tensor)
        return hollow(shape, dtype)

    def allocate(self, context: int, tensor: int, shape: Sequence[int], dtype: Dtype) -> Array:
        """Give an output its memory. Paddle has usually inferred its shape."""
        if self._count(tensor, None) != math.prod(shape):
            self._set_shape(tensor, len(shape), (c_int64 * len(shape))(*shape), None)
        return view(self._allocate(context, tensor, _NUMBERS[dtype][1]), shape, dtype)


class _List(ctypes.Structure):
    """A list as Paddle's C interface returns it."""

    _fields_ = (("size", c_size_t), ("data", c_void_p))


def vector(address: int, dtype: Dtype) -> list[int]:
    """The elements of a std::vector, which starts with the addresses of its two ends."""
    begin, end = view(address, [2], I64).tolist()
    elements: list[int] = view(begin, [(end - begin) // dtype.itemsize], dtype).tolist()
    return elements


def dtype_attribute(number: int) -> Dtype | None:
    """None is Paddle's "undefined"."""
    if number and number not in _BY_NUMBER:
        refuse("the dtype that it asks for is not simulated")
    return _BY_NUMBER.get(number)


@functools.cache
def phi() -> Phi:
    return Phi()
