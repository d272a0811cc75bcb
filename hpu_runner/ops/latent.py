"""Latent attention, composed of small ops. No head's key or value is ever made.

With K and V a head's two parts of `key_value`, and c a latent, q . (K c) = (K' q) . c, and a
weighted sum of V c is V times that of c. So all heads attend to the latents themselves. Prefill
does so too: expanding them would take fewer flops there, but would give other bits than decode.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hpu_runner.forward_meta.meta import ForwardMeta
from hpu_runner.ops.contract import OpMaker, PassOp
from hpu_runner.ops.specs import AttendSpec, LatentAttentionSpec, Projection, Weights

if TYPE_CHECKING:
    from paddle import Tensor

# (plain queries [T, Nq * Dn], rotated ones [T, Nq * Dr], keys [T, L + Dr], meta) -> [T, Nq * Dv]
LatentAttendOp: TypeAlias = Callable[["Tensor", "Tensor", "Tensor", ForwardMeta], "Tensor"]
# Makes one, of the weights that absorb, [Nq, L, Dn], and of those that expand, [Nq, Dv, L].
MakeLatentAttend: TypeAlias = Callable[[Weights, AttendSpec, Weights], LatentAttendOp]


def compose(ops: OpMaker, spec: LatentAttentionSpec, make_attend: MakeLatentAttend) -> PassOp:
    """The contract's `latent_attention`. Sizes are named as in the spec."""
    heads, latent_dim = spec.num_heads, spec.key_value.shape[1]
    plain_dim = (spec.key_value.shape[0] - spec.output.shape[1]) // heads
    narrow = ops.linear(spec.query_down) if spec.query_down else None
    query_norm = ops.head_norm(spec.query_norm) if spec.query_norm else None
    plain_queries, rotary_queries = map(ops.linear, _split_heads(spec.query, heads, plain_dim))
    latents, rotary_keys = map(ops.linear, _split_heads(spec.latent, 1, latent_dim))
    latent_norm, rotate = ops.head_norm(spec.latent_norm), ops.rotate(spec.rotary)
    up = spec.key_value.widened().reshape(heads, -1, latent_dim)
    attend = make_attend(up[:, :plain_dim].transpose(0, 2, 1), spec.attend, up[:, plain_dim:])
    join_keys, output = ops.join_heads(1), ops.linear(spec.output)

    def attention(x: Tensor, meta: ForwardMeta) -> Tensor:
        keys = join_keys(latent_norm(latents(x)), rotate(rotary_keys(x), meta))
        x = narrow(x) if narrow else x
        x = query_norm(x) if query_norm else x
        return output(attend(plain_queries(x), rotate(rotary_queries(x), meta), keys, meta))

    return attention


def compose_attend(
    ops: OpMaker, absorbing: Weights, spec: AttendSpec, expanding: Weights
) -> LatentAttendOp:
    absorb, expand = ops.head_linear(absorbing), ops.head_linear(expanding)
    join, attend = ops.join_heads(spec.num_heads), ops.attend(spec)
    return lambda plain, rotated, keys, meta: expand(
        attend(join(absorb(plain), rotated), keys, None, meta)
    )


def _split_heads(spec: Projection, heads: int, at: int) -> list[Projection]:
    """The projection to each head's first `at` outputs, and that to the rest."""
    rows = np.arange(spec.shape[0]).reshape(heads, -1)
    return [_outputs(spec, part.ravel()) for part in (rows[:, :at], rows[:, at:])]


def _outputs(spec: Projection, rows: NDArray[np.intp]) -> Projection:
    bias = None if spec.bias is None else spec.bias[rows]
    scales = spec.scales and spec.scales.of_outputs(lambda table: table[rows])
    return replace(spec, weight=spec.weight[rows], bias=bias, scales=scales)
