"""Queries, keys and values from ordinary kernels: for cross-attention, and odd head sizes."""

from __future__ import annotations

import paddle
from paddle import Tensor

from hpu_runner.errors import ConfigError
from hpu_runner.ops.contract import RowOp
from hpu_runner.ops.hpu.device import Device
from hpu_runner.ops.hpu.layers import Linear, Norm
from hpu_runner.ops.specs import AttentionSpec, KeyValueSpec, NormSpec, Projection


class KeysValues:
    def __init__(self, device: Device, spec: KeyValueSpec) -> None:
        self._keys = _heads(device, spec.key, spec.key_norm)
        self._values = Linear(device, spec.value)

    def __call__(self, x: Tensor) -> Tensor:
        """[n, H] -> [2 * n, Nk * D]"""
        return paddle.concat([self._keys(x), self._values(x)])


class PlainQkv:
    def __init__(self, device: Device, spec: AttentionSpec) -> None:
        if spec.rotary:
            raise ConfigError("on a Gaudi, cross-attention cannot have a rotary embedding")
        self.queries = _heads(device, spec.query, spec.query_norm)
        self.keys_values = KeysValues(device, spec.key_value) if spec.key_value else None


def _heads(device: Device, projection: Projection, norm_spec: NormSpec | None) -> RowOp:
    linear = Linear(device, projection)
    if norm_spec is None:
        return linear
    norm, size = Norm(device, norm_spec), len(norm_spec.weight)
    return lambda x: norm(linear(x).reshape([-1, size]))[0].reshape([x.shape[0], -1])
