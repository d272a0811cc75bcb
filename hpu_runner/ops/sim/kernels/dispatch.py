"""From Paddle's call of a kernel to a NumPy function, by way of the recipe cache.

Paddle itself picks the kernel, makes operands contiguous and falls back to the CPU, just as it
would with the vendor's plugin. A recipe's key is the kernel, its dtype, the shapes of its inputs
and its attributes, which is the vendor's rule wherever a kernel does not say otherwise.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeVar

import numpy as np

from hpu_runner.ops.sim import plugin
from hpu_runner.ops.sim.arrays import I32, I64, Array, Dtype
from hpu_runner.ops.sim.card import Card, Launch
from hpu_runner.ops.sim.checks import RefusedError, check_addresses, check_tensor_count, refuse
from hpu_runner.ops.sim.kernels import phi as c_api
from hpu_runner.ops.sim.kernels.phi import dtype_attribute, phi, vector
from hpu_runner.ops.sim.prices import Cost, Work

_Compute = TypeVar("_Compute", bound=Callable[..., Any])


class Arg(Enum):
    """One parameter of a kernel's C++ signature."""

    DATA = auto()  # a tensor of the kernel's dtype
    OPTIONAL = auto()  # the same, or none
    LIST = auto()  # several
    VIEW = auto()  # one with strides of its own
    OTHER = auto()  # a tensor of another dtype, which is part of the key
    INDEX = auto()  # a tensor of another dtype, which the key wrongly leaves out
    INDICES = auto()  # several
    BOOL = auto()
    INT = auto()
    FLOAT = auto()
    SCALAR = auto()
    INT_ARRAY = auto()
    INT_VECTOR = auto()
    DTYPE = auto()


_INPUTS = {
    **dict.fromkeys((Arg.DATA, Arg.VIEW, Arg.OTHER, Arg.INDEX), c_api.TENSOR),
    **dict.fromkeys((Arg.LIST, Arg.INDICES), c_api.TENSOR_LIST),
    Arg.OPTIONAL: c_api.OPTIONAL_TENSOR,
}


# How plugin.cc's Signature reads each.
_LETTERS = {
    **dict.fromkeys((Arg.DATA, Arg.OTHER, Arg.INDEX), "t"),
    **dict.fromkeys((Arg.LIST, Arg.INDICES), "l"),
    **dict.fromkeys((Arg.INT, Arg.DTYPE), "i"),
    Arg.OPTIONAL: "o", Arg.VIEW: "v", Arg.BOOL: "b", Arg.FLOAT: "f",
    Arg.SCALAR: "s", Arg.INT_ARRAY: "a", Arg.INT_VECTOR: "w",
}  # fmt: skip


@dataclass(frozen=True)
class Kernel:
    """One of the vendor's kernels: its signature, and the NumPy function that stands for it."""

    name: str
    dtypes: Sequence[Dtype]
    arguments: Sequence[Arg]
    compute: Callable[..., Any] | None  # returns an array, or with several outputs a tuple
    outputs: int = 1
    may_alias: bool = False  # the vendor names the inputs, rather than telling them by address
    # From the result and the arguments. Without it, the kernel moves each of its tensors once.
    work: Callable[..., Work] | None = None
    # `compute` for a dry card, where the results differ from those that Paddle has inferred.
    dry: Callable[..., Any] | None = None


_KERNELS: list[Kernel] = []


def kernel(
    name: str, dtypes: Sequence[Dtype], *arguments: Arg, **options: Any
) -> Callable[[_Compute], _Compute]:
    """`options` are the further fields of `Kernel`."""

    def add(compute: _Compute) -> _Compute:
        _KERNELS.append(Kernel(name, dtypes, arguments, compute, **options))
        return compute

    return add


def not_simulated(names: str, dtypes: Sequence[Dtype], inputs: int = 1) -> None:
    """The card has these kernels, so they must not pass for CPU fallbacks."""
    _KERNELS.extend(Kernel(name, dtypes, [Arg.OTHER] * inputs, None) for name in names.split())


def register() -> None:
    """Called while Paddle loads the plugin.

    So no kernel's module may import Paddle at its top: imported first, it would be half made here.
    """
    import paddle

    # Paddle 3.3 renamed this kernel, and gave the old name to one with other arguments.
    renamed = {"fused_rms_norm_quant": "rms_norm"} if paddle.__version__.startswith("3.2.") else {}
    loaded = plugin.load()
    Card()
    loaded.shared.on_kernel = plugin.OnKernel(_on_kernel)
    loaded.shared.on_fallback = plugin.OnFallback(
        lambda name: Card.in_use.fell_back.update([name.decode()])
    )
    for slot, entry in enumerate(_KERNELS):
        address = loaded.kernel_address(slot)
        assert address, "plugin.cc has too few slots"
        letters = "".join(_LETTERS[argument] for argument in entry.arguments)
        loaded.shared.arguments[slot] = (letters + "r" * entry.outputs).encode()
        inputs = [_INPUTS[argument] for argument in entry.arguments if argument in _INPUTS]
        name = renamed.get(entry.name, entry.name)
        for dtype in entry.dtypes:
            phi().register(name, dtype, inputs, entry.outputs, address)


def _on_kernel(slot: int, address: int) -> None:
    entry, call = _KERNELS[slot], plugin.Call.from_address(address)
    try:
        with np.errstate(all="ignore"):
            _run(entry, call)
        call.done = 1
    except BaseException as error:
        plugin.load().fail(error.naming(entry.name) if isinstance(error, RefusedError) else error)


def _run(entry: Kernel, call: plugin.Call) -> None:
    if entry.compute is None:
        refuse("the card has this kernel, but it is not simulated")
    api, card = phi(), Card.in_use
    words, reals = iter(call.words[:]), iter(call.reals)
    context = next(words)
    inputs = _Inputs()
    values = [inputs.read(argument, words, reals) for argument in entry.arguments]
    outputs = [next(words) for _ in range(entry.outputs)]

    if len(inputs.dtypes) > 1:
        refuse(f"its operands mix {' and '.join(sorted(map(str, inputs.dtypes)))}")
    if not entry.may_alias:
        check_addresses(inputs.addresses)
    check_tensor_count(len(inputs.shapes) + entry.outputs)
    compute = entry.dry if card.dry else entry.compute
    results = compute(*values) if compute else api.inferred(outputs[0])
    if entry.outputs == 1:
        results = (results,)

    in_place = api.address(outputs[0]) in inputs.addresses
    if np.size(results[0]):

        def cost() -> Cost:
            if entry.work:
                return Cost([entry.work(results[0], *values)])
            written = sum(result.nbytes for result in results if result is not None)
            return Cost([Work(moved=inputs.bytes + written)])

        key = (*inputs.dtypes, in_place, tuple(inputs.key))
        frozen = {"shapes": inputs.shapes, "index dtypes": inputs.index_dtypes}
        launch = Launch(entry.name, key, inputs.shapes, frozen, cost)
        card.launch(launch)
        if card.dry:
            call.replay = card.replayable(launch)
    for output, result in zip(outputs, results, strict=True):
        if output and result is not None:
            memory = api.allocate(context, output, result.shape, result.dtype)
            if not card.dry:
                memory[...] = result


class _Inputs:
    """Reads a call's arguments, and sorts what it learns by the part it plays in a recipe."""

    def __init__(self) -> None:
        self.addresses: list[int] = []
        self.bytes = 0
        self.shapes: list[tuple[int, ...]] = []
        self.dtypes: set[Dtype] = set()
        self.index_dtypes: list[Dtype] = []
        self.key: list[object] = []

    def read(self, argument: Arg, words: Iterator[int], reals: Iterator[float]) -> Any:
        if argument is Arg.FLOAT:  # a float, in the low half of its register
            self.key.append(bits := struct.pack("d", next(reals))[:4])
            return struct.unpack("f", bits)[0]
        word = next(words)
        if argument is Arg.DATA or argument is Arg.INDEX or argument is Arg.OTHER:
            return self._tensor(argument, word)
        if argument is Arg.LIST or argument is Arg.INDICES:
            each = Arg.DATA if argument is Arg.LIST else Arg.INDEX
            return [self._tensor(each, tensor) for tensor in vector(word, I64)]
        if argument is Arg.OPTIONAL:
            tensor = phi().optional(word)
            self.key.append(bool(tensor))
            return self._tensor(Arg.DATA, tensor) if tensor else None
        if argument is Arg.VIEW:
            array = self._tensor(argument, word)
            self.key += [array.strides, phi().offset(word)]
            return array
        value = _ATTRIBUTES[argument](word)
        self.key.append(value if value == value else "nan")
        return value

    def _tensor(self, argument: Arg, tensor: int) -> Array:
        array, address = phi().array(tensor, strided=argument is Arg.VIEW)
        if array.size:
            self.addresses.append(address)
        self.bytes += array.nbytes
        self.shapes.append(array.shape or (1,))
        if argument is Arg.INDEX:
            self.index_dtypes.append(array.dtype)
        elif argument is Arg.OTHER:
            self.key.append(array.dtype)
        else:
            self.dtypes.add(array.dtype)
        return array


def _int32(word: int) -> int:
    return (word & 0x7FFFFFFF) - (word & 0x80000000)


_ATTRIBUTES: dict[Arg, Callable[[int], Any]] = {
    Arg.BOOL: lambda word: bool(word & 0xFF),
    Arg.INT: _int32,
    Arg.SCALAR: lambda word: phi().scalar(word),
    Arg.INT_ARRAY: lambda word: phi().ints(word),
    Arg.INT_VECTOR: lambda word: tuple(vector(word, I32)),
    Arg.DTYPE: lambda word: dtype_attribute(_int32(word)),
}
