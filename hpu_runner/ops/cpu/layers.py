"""Native ops, with the signatures that the contract gives them."""

from __future__ import annotations

from dataclasses import dataclass

from paddle import Tensor

from hpu_runner.forward_meta.meta import ForwardMeta
from hpu_runner.ops.cpu import _native
from hpu_runner.ops.cpu.launcher import Launcher
from hpu_runner.ops.cpu.tensors import Results, view


@dataclass
class Layer:
    """[rows, any] -> [rows, width]"""

    launcher: Launcher
    op: _native.Op
    width: int

    def __call__(self, x: Tensor, meta: ForwardMeta | None = None) -> Tensor:
        return self.launcher.launch(self.op, [x], [(x.shape[0], self.width)], meta)[0]


class Head(Layer):
    """It runs in every step, outside the capture, so it keeps its program and its result."""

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
    launcher: Launcher
    op: _native.AddNorm

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        shape = (x.shape[0], x.shape[1])
        if residual is None:
            return self.launcher.launch(self.op, [x], [shape])[0], x
        normed, summed = self.launcher.launch(self.op, [x, residual], [shape, shape])
        return normed, summed


@dataclass
class CacheWriter:
    launcher: Launcher
    op: _native.CacheWriter

    def __call__(self, x: Tensor, meta: ForwardMeta) -> Tensor:
        self.launcher.launch(self.op, [x], [], meta)
        return x
