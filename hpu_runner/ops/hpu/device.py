"""The card: copies to and from it, and the constants that live on it.

All copies share one staging buffer, which the plugin reuses without waiting. So nothing is
uploaded while a non-blocking upload may still be in flight.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from hpu_runner.forward_meta.meta import Floats
from hpu_runner.ops.host_tensor import host_tensor
from hpu_runner.ops.weightless import Weightless

Array = NDArray[Any]

_ALIGNMENT = 32  # four-byte words: the card addresses tensors at multiples of 128 bytes
_MODERATE = 2.0**13  # no weight up to this can cause an overflow: see nan_guard.py


def bfloat16(values: Array) -> NDArray[np.uint16]:
    """The bits of `values` as bfloat16. Paddle reads a uint16 array as just that."""
    return values.astype(ml_dtypes.bfloat16, copy=False).view(np.uint16)


def _is_moderate(values: Array) -> bool:
    """Reads bfloat16 by its bits, which order as integers within each sign, with NaN on top."""
    if values.dtype != np.uint16:
        return bool((abs(values) <= _MODERATE).all())
    limit = int(bfloat16(np.array([_MODERATE], np.float32))[0])
    positive, negative = values.view(np.int16).max(initial=0), values.max(initial=0)
    return int(positive) <= limit and int(negative) <= limit + 0x8000


class Device:
    """One card, and the vendor's fused ops that run on it."""

    def __init__(self, place: paddle.CustomPlace, vendor: Any) -> None:
        self.place, self.vendor = place, vendor
        self.stays_finite = True  # as far as the weights so far tell: see nan_guard.py
        self.has_zero_token = False  # whether some token's embedding is all zeros
        self.uploads = 0  # non-blocking ones, so far
        self._in_flight = False  # the last of them may not be done
        self._words = np.empty(_ALIGNMENT, np.int32)
        self._host_words = host_tensor(self._words)
        self._stream = paddle.device.current_stream(place)
        with paddle.device.device_guard(place):  # an event cannot name its place
            self._uploaded = self._stream.record_event()  # recorded anew after each
        self._reading = paddle.device.Stream(place)
        self._constants: dict[Hashable, Tensor] = {}
        self._seen: set[Hashable] = set()
        self._zeros: Tensor | None = None

    def put(self, array: Array | Weightless) -> Tensor:
        """Upload a model's parameter."""
        if isinstance(array, Weightless):
            dtype: Any = "bfloat16" if array.dtype == np.uint16 else array.dtype.name
            return paddle.empty(array.shape, dtype, device=self.place)
        self.note_parameter(array)
        return self.upload(array)

    def weight(self, values: Array) -> Tensor:
        return self.put(bfloat16(values))

    def note_parameter(self, values: Array) -> None:
        if self.stays_finite and values.dtype.kind != "i":
            self.stays_finite = _is_moderate(values)

    def upload(self, array: Array) -> Tensor:
        self._finish_upload()
        host = host_tensor(np.require(array, requirements=["C", "W"]))
        tensor: Tensor = host._copy_to(self.place, True)
        return tensor

    def host_words(self, count: int) -> NDArray[np.int32]:
        """Zeros to fill for `send_words`. Steps share them, since a new host tensor is slow."""
        self._finish_upload()
        if len(self._words) < count:
            self._words = np.empty(2 * count, np.int32)
            self._host_words = host_tensor(self._words)
        words = self._words[:count]
        words.fill(0)
        return words

    def send_words(self, count: int, *, blocking: bool) -> Tensor:
        tensor: Tensor = self._host_words[:count]._copy_to(self.place, blocking)
        if not blocking:
            self._uploaded.record(self._stream)
            self.uploads, self._in_flight = self.uploads + 1, True
        return tensor

    def _finish_upload(self) -> None:
        if self._in_flight:
            self._uploaded.synchronize()
            self._in_flight = False

    def fetch(self, x: Tensor, uploads: int | None = None) -> Floats:
        """Copy x out. `uploads` is that count when x was launched.

        A copy waits for its whole stream. So if the next step has been uploaded since, it goes on
        another stream, which waits for that upload alone and leaves the step running.
        """
        if uploads is not None and uploads < self.uploads:
            self._reading.wait_event(self._uploaded)
            with paddle.device.stream_guard(self._reading):
                values: Array = x.numpy()
        else:
            values = x.numpy()
        self._in_flight = False
        if values.dtype == np.uint16:
            values = values.view(ml_dtypes.bfloat16).astype(np.float32)
        return values

    def wait(self) -> None:
        # Only the stream's own wait drains the plugin's launch queue; the device's may not.
        self._stream.synchronize()
        self._in_flight = False

    def constant(self, key: Hashable, make: Callable[[], Array]) -> Tensor:
        """A tensor that is uploaded at its first use, which warmup sees to."""
        if key not in self._constants:
            self._constants[key] = self.upload(make())
        return self._constants[key]

    def number(self, value: float, dtype: str = "float32", rank: int = 2) -> Tensor:
        """`value` as an operand that broadcasts. A Python number would cost a launch each time."""

        def make() -> Array:
            if dtype == "bfloat16":
                return bfloat16(np.full((1,) * rank, value, np.float32))
            return np.full((1,) * rank, value, dtype)

        return self.constant(("number", value, dtype, rank), make)

    def arange(self, count: int, step: int = 1) -> Tensor:
        """Multiples of `step` from 0: [count] int32."""
        return self.constant(
            ("arange", count, step), lambda: np.arange(count, dtype=np.int32) * step
        )

    def zeros(self, shape: Sequence[int]) -> Tensor:
        """bfloat16, to be read only: all sizes are views of one buffer."""
        key, count = ("zeros", *shape), math.prod(shape)
        if key not in self._constants:
            if self._zeros is None or self._zeros.shape[0] < count:
                self._zeros = self.upload(np.zeros(count, np.uint16))
            self._constants[key] = self._zeros[:count].reshape(shape)
        return self._constants[key]

    def identity(self, size: int) -> Tensor:
        """The bfloat16 matrix that changes nothing."""
        return self.constant(("identity", size), lambda: np.diag(bfloat16(np.ones(size))))

    def padding(self, *shape: int) -> Tensor:
        """float32 zeros, to be read only."""
        return self.constant(("padding", *shape), lambda: np.zeros(shape, np.float32))

    def first_time(self, key: Hashable) -> bool:
        """True once for each key: the moment to compile what only a rarer step would need."""
        new = key not in self._seen
        self._seen.add(key)
        return new

    def is_finite(self, x: Tensor) -> Tensor:
        """Which values of a normed [T, H] are finite. It may hold NaN but never -inf."""
        return paddle.less_than(x, self.number(math.inf, "bfloat16"))


class Packet:
    """Small host arrays that go to the card in one copy."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.words: Tensor | None = None  # int32, once sent
        self._arrays: list[tuple[int, Array]] = []
        self._length = 0

    def ints(self, values: Array, room: int | None = None) -> Field:
        """With `room`, the field is flat, and has zeros after the values up to that length."""
        return self._add(values.astype(np.int32, copy=False), room)

    def floats(self, values: Array) -> Field:
        return self._add(values.astype(np.float32, copy=False))

    def send(self, *, blocking: bool = True) -> None:
        words = self.device.host_words(self._length)
        for start, array in self._arrays:
            words[start : start + array.size] = array
        self.words = self.device.send_words(self._length, blocking=blocking)

    def _add(self, array: Array, room: int | None = None) -> Field:
        if self.words is not None:  # wanted by an op that was made after the upload
            late = Packet(self.device)
            field = late._add(array, room)
            late.send()
            return field
        start = self._length
        self._arrays.append((start, array.ravel().view(np.int32)))
        size = room or array.size
        self._length += size + -size % _ALIGNMENT
        return Field(self, start, (room,) if room else array.shape, array.dtype.kind == "f")


class Field:
    """One array of a packet."""

    def __init__(self, packet: Packet, start: int, shape: Sequence[int], is_float: bool) -> None:
        self._packet, self._start, self._shape, self._is_float = packet, start, shape, is_float

    @functools.cached_property
    def tensor(self) -> Tensor:
        """A view of the packet. Slicing axis 0 launches nothing, whatever the offset."""
        assert self._packet.words is not None, "the packet has yet to be sent"
        view = self._packet.words[self._start : self._start + math.prod(self._shape)]
        if self._is_float:
            view = view.view("float32")
        return view if len(self._shape) == 1 else view.reshape(self._shape)

    def bytes(self) -> Tensor:
        """A flat uint8 view. It is cut last, since Paddle misplaces a narrower view of a slice."""
        assert self._packet.words is not None, "the packet has yet to be sent"
        start = 4 * self._start
        view: Tensor = self._packet.words.view("uint8")[start : start + 4 * math.prod(self._shape)]
        return view
