"""A stand-in for a back end that notes the largest magnitudes in each layer, for a calibration.

It composes the large ops, since a fused op hides its insides. models/calibration.py has the names.
"""

from __future__ import annotations

import json
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from hpu_runner.forward_meta.meta import ForwardMeta
from hpu_runner.forward_meta.step import Step
from hpu_runner.ops import specs
from hpu_runner.ops.composed import ComposingBackend
from hpu_runner.ops.contract import Backend, PassOp, RowOp

if TYPE_CHECKING:
    from paddle import Tensor


class MeasuringBackend:
    """Records the largest inputs of a back end's ops. Each attention op starts a new layer."""

    has_fp8 = False  # what is measured is a model that has been widened

    def __init__(self, inner: Backend, path: Path) -> None:
        self._inner, self._path = cast("ComposingBackend", inner), path
        self._layers: list[dict[str, float]] = []
        self._real = np.zeros(0, np.intp)  # the tokens of this step that are not padding

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def save(self) -> None:
        self._path.write_text(json.dumps(self._layers), encoding="utf-8")

    def capture(self, forward: PassOp) -> PassOp:
        return forward

    def upload(self, step: Step, *, overlapped: bool = False) -> None:
        prefill, decode = step.meta.prefill, step.meta.decode
        decoding = prefill.num_tokens + np.arange(decode.token_counts.sum())
        self._real = np.concatenate([np.arange(prefill.token_counts.sum()), decoding])
        self._inner.upload(step, overlapped=overlapped)

    def attention(self, spec: specs.AttentionSpec) -> PassOp:
        self._layers.append({})
        ops, before, after = self._inner, self._noting("qkv"), self._noting("output")
        project, attend, output = ops.qkv(spec), ops.attend(spec), ops.linear(spec.output)
        notes = [self._noting(name) for name in specs.CacheMaxima._fields]

        def attention(x: Tensor, meta: ForwardMeta) -> Tensor:
            heads = project(before(x), meta)
            for note, each in zip(notes, heads, strict=True):
                note(cast("Tensor", each))
            return output(after(attend(*heads, meta)))

        return attention

    def latent_attention(self, spec: specs.LatentAttentionSpec) -> PassOp:
        self._layers.append({})
        return self._inner.latent_attention(spec)

    def mlp(self, spec: specs.MlpSpec) -> RowOp:
        before, mlp = self._noting("gate_up"), self._mlp(spec, "down")
        return lambda x: mlp(before(x))

    def experts(self, spec: specs.ExpertsSpec) -> RowOp:
        """Every expert sees every token, so each has a maximum, however seldom it is chosen."""
        ops, before = self._inner, self._noting("experts.gate_up")
        route = ops.route(spec)
        experts = [
            (self._mlp(mlp, f"experts.{index}.down"), ops.weigh(index))
            for index, mlp in enumerate(spec.experts, spec.first_expert)
        ]

        def mix(x: Tensor) -> Tensor:
            weights = route(before(x))
            return reduce(ops.add, (weigh(mlp(x), weights) for mlp, weigh in experts))

        return mix

    def _mlp(self, spec: specs.MlpSpec, name: str) -> RowOp:
        inner, note = self._inner.mlp_inner(spec), self._noting(name)
        down = self._inner.linear(spec.down)
        return lambda x: down(note(inner(x)))

    def _noting(self, name: str) -> RowOp:
        """An op that returns its input."""
        maxima = self._layers[-1]

        def note(x: Tensor) -> Tensor:
            magnitudes = abs(self._inner.to_host(x)[self._real])
            maxima[name] = float(magnitudes.max(initial=maxima.get(name, 0)))
            return x

        return note
