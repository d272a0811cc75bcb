"""Attention, MLPs and experts, written once as compositions of the contract's small ops.

They are right on any back end whose small ops are. T: tokens. H: hidden size. D: head size.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING, ClassVar, TypeAlias

from hpu_runner.errors import ConfigError
from hpu_runner.forward_meta.meta import ForwardMeta
from hpu_runner.ops import latent, specs
from hpu_runner.ops.contract import Backend, PairOp, PassOp, RowOp

if TYPE_CHECKING:
    from paddle import Tensor

QkvOp: TypeAlias = "Callable[[Tensor, ForwardMeta], tuple[Tensor, Tensor | None, Tensor | None]]"


class ComposingBackend(Backend):
    """The base of every back end. One that can fuse a large op overrides its method, and calls
    this class's for a spec that it cannot. No op here keeps its spec.
    """

    # The options that the back end's fused ops implement.
    fused_options: ClassVar[frozenset[str]] = frozenset()

    def _fuses(self, spec: object) -> bool:
        return specs.options_in_use(spec) <= self.fused_options

    def attention(self, spec: specs.AttentionSpec) -> PassOp:
        project, attend, output = self.qkv(spec), self.attend(spec), self.linear(spec.output)
        return lambda x, meta: output(attend(*project(x, meta), meta))

    def latent_attention(self, spec: specs.LatentAttentionSpec) -> PassOp:
        return latent.compose(self, spec, partial(latent.compose_attend, self))

    def cache_writer(self, spec: specs.KeyValueSpec, layer: int, group: int = 0) -> PassOp:
        keys, values = self._heads(spec.key, spec.key_norm, None), self.linear(spec.value)
        write = self.write_cache(layer, group)

        def cache(x: Tensor, meta: ForwardMeta) -> Tensor:
            write(keys(x, meta), values(x), meta)
            return x

        return cache

    def mlp(self, spec: specs.MlpSpec) -> RowOp:
        inner, down = self.mlp_inner(spec), self.linear(spec.down)
        return lambda x: down(inner(x))

    def mlp_inner(self, spec: specs.MlpSpec) -> RowOp:
        """The first half of an MLP: [T, H] -> what `down` takes."""
        up, activate = self.linear(spec.up), self.activation(spec.activation)
        if spec.gate is None:
            return lambda x: activate(up(x))
        gate = self.linear(spec.gate)
        if spec.clamp:
            clamped = self.clamped_gate(spec.clamp)
            return lambda x: clamped(gate(x), up(x))
        return lambda x: self.multiply(activate(gate(x)), up(x))

    def mix_experts(self, experts: Sequence[specs.MlpSpec], first_expert: int) -> PairOp:
        """Every expert runs on every token, so that no shape depends on the routing."""
        if not experts:
            raise ConfigError("every rank must hold an expert; use fewer ranks")
        ops = [(self.mlp(spec), self.weigh(at)) for at, spec in enumerate(experts, first_expert)]
        return lambda x, weights: reduce(self.add, (weigh(mlp(x), weights) for mlp, weigh in ops))

    def experts(self, spec: specs.ExpertsSpec) -> RowOp:
        route, mix = self.route(spec), self.mix_experts(spec.experts, spec.first_expert)
        return lambda x: mix(x, route(x))

    def qkv(self, spec: specs.AttentionSpec) -> QkvOp:
        """The first half of an attention block: [T, H] -> what `attend` takes."""
        queries = self._heads(spec.query, spec.query_norm, spec.rotary)
        if spec.key_value is None:
            return lambda x, meta: (queries(x, meta), None, None)
        keys = self._heads(spec.key_value.key, spec.key_value.key_norm, spec.rotary)
        values = self.linear(spec.key_value.value)
        return lambda x, meta: (queries(x, meta), keys(x, meta), values(x))

    def _heads(
        self, spec: specs.Projection, norm_spec: specs.NormSpec | None, rotary: specs.Rotary | None
    ) -> PassOp:
        """Queries or keys: [T, H] -> [T, heads * D], projected, normed and rotated."""
        linear = self.linear(spec)
        norm = self.head_norm(norm_spec) if norm_spec else None
        rotate = self.rotate(rotary) if rotary else None

        def heads(x: Tensor, meta: ForwardMeta) -> Tensor:
            x = norm(linear(x)) if norm else linear(x)
            return rotate(x, meta) if rotate else x

        return heads
