"""Runs an op at once, or while a model is being captured, writes it down."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, cast

from paddle import Tensor

from hpu_runner.forward_meta.meta import ForwardMeta
from hpu_runner.ops.cpu import _native
from hpu_runner.ops.cpu.tensors import empty, view, wrap

# An op in Python, such as a collective. It gets its inputs, then the outputs to fill, as arrays.
HostOp: TypeAlias = Callable[..., None]


class Value:
    """Stands in for an activation during a capture."""

    def __init__(self, rows: int, width: int) -> None:
        self.shape = (rows, width)


class Instruction(NamedTuple):
    """One recorded launch."""

    op: _native.Op | HostOp
    inputs: list[Value]
    outputs: list[Value]


class Launcher:
    """The one way by which an op is run, so that `Captured` can record them all."""

    def __init__(self, machine: _native.Machine) -> None:
        self.machine = machine
        self.step = 0  # uploads so far
        self.tape: list[Instruction] | None = None

    def launch(
        self,
        op: _native.Op | HostOp,
        inputs: Sequence[Tensor],
        shapes: Sequence[tuple[int, int]],
        meta: ForwardMeta | None = None,
        ids: Tensor | None = None,
    ) -> list[Tensor]:
        """Run or record `op`, which has an output for each of `shapes`."""
        if self.tape is not None:
            values = [Value(*shape) for shape in shapes]
            self.tape.append(Instruction(op, cast("list[Value]", list(inputs)), values))
            return cast("list[Tensor]", values)

        outputs = [empty(shape) for shape in shapes]
        buffers = [*map(view, inputs), *outputs]
        if isinstance(op, _native.Op):
            program = self.alone(op, len(inputs), len(outputs))
            program.run(buffers, meta.device if meta else (), None if ids is None else view(ids))
        else:
            op(*buffers)
        return [wrap(output) for output in outputs]

    def alone(self, op: _native.Op, inputs: int, outputs: int) -> _native.Program:
        """A program whose buffers are the op's inputs, then its outputs."""
        return _native.Program(self.machine, [(op, range(inputs), range(inputs, inputs + outputs))])
