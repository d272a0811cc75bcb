"""Native ops, with the signatures that the contract gives them."""

from __future__ import annotations

from dataclasses import dataclass

from paddle import Tensor

from hpu_runner.forward_meta.meta import ForwardMeta
from hpu_runner.ops.cpu import _native
from hpu_runner.ops.cpu.launcher import HostOp, Launcher
from hpu_runner.ops.cpu.tensors import Results, view


@dataclass
class Layer:
    """An op of one input and one output: [rows, any] -> [rows, width]."""

    launcher: Launcher
    op: _native.Op | HostOp
    width: int | None = None  # None: the input's

    def __call__(self, x: Tensor, meta: ForwardMeta | None = None) -> Tensor:
        shape = (x.shape[0], self.width or x.shape[1])
        return self.launcher.launch(self.op, [x], [shape], meta)[0]


@dataclass
class Pair:
    """An op of two inputs, whose output has the shape of the first."""

    launcher: Launcher
    op: _native.Op | HostOp

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        return self.launcher.launch(self.op, [x, y], [(x.shape[0], x.shape[1])])[0]


class Join(Pair):
    """An op of two inputs, whose output is as wide as both."""

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        return self.launcher.launch(self.op, [x, y], [(x.shape[0], x.shape[1] + y.shape[1])])[0]


class Head(Layer):
    """The head. It runs in every step, outside the capture, so it keeps its program and result."""

    width: int

    def __init__(self, launcher: Launcher, op: _native.Linear, width: int) -> None:
        super().__init__(launcher, op, width)
        self._run = launcher.alone(op, 1, 1).run
        self._results = Results()

    def __call__(self, x: Tensor, meta: ForwardMeta | None = None) -> Tensor:
        if self.launcher.tape is not None:
            return super().__call__(x)
        rows = view(x)
        logits = self._results.take((len(rows), self.width), self.launcher.step)
        self._run((rows, view(logits)))
        return logits


@dataclass
class Embedding:
    """The embedding, whose packed token table a tied head shares."""

    launcher: Launcher
    op: _native.Embedding
    tokens: _native.Linear
    shape: tuple[int, ...]  # [V, H]

    def __call__(self, ids: Tensor, meta: ForwardMeta) -> Tensor:
        return self.launcher.launch(self.op, [], [(ids.shape[0], self.shape[1])], meta, ids)[0]

    def tied_head(self) -> Head:
        return Head(self.launcher, self.tokens, self.shape[0])


@dataclass
class AddNorm:
    """A norm, which first adds the residual if there is one."""

    launcher: Launcher
    op: _native.AddNorm

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        shape = (x.shape[0], x.shape[1])
        if residual is None:
            return self.launcher.launch(self.op, [x], [shape])[0], x
        normed, summed = self.launcher.launch(self.op, [x, residual], [shape, shape])
        return normed, summed


@dataclass
class WriteCache:
    """The op that caches keys and values."""

    launcher: Launcher
    op: _native.WriteCache

    def __call__(self, keys: Tensor, values: Tensor | None, meta: ForwardMeta) -> None:
        self.launcher.launch(self.op, [keys] if values is None else [keys, values], [], meta)


@dataclass
class Attend:
    """The contract's `attend`, as two native ops: write the cache, then read it."""

    write: WriteCache
    read: Layer

    def __call__(
        self, queries: Tensor, keys: Tensor | None, values: Tensor | None, meta: ForwardMeta
    ) -> Tensor:
        if keys is not None:
            self.write(keys, values, meta)
        return self.read(queries, meta)


@dataclass
class LatentAttend:
    """A `latent.LatentAttendOp`, as two native ops: write the cache, then read it."""

    launcher: Launcher
    write: WriteCache
    op: _native.LatentAttend
    width: int

    def __call__(self, plain: Tensor, rotated: Tensor, keys: Tensor, meta: ForwardMeta) -> Tensor:
        self.write(keys, None, meta)
        shape = (plain.shape[0], self.width)
        return self.launcher.launch(self.op, [plain, rotated], [shape], meta)[0]
