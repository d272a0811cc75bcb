"""Which ops of a model run in FP8, and the maxima that their scales come from."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any, TypeAlias, TypeVar, cast

from hpu_runner.errors import ConfigError
from hpu_runner.models.architectures.base import DecoderOnly
from hpu_runner.models.blocks import BlockSpec
from hpu_runner.models.calibration import Calibration
from hpu_runner.models.checkpoint import Checkpoint
from hpu_runner.ops.contract import Backend
from hpu_runner.ops.groups import Ranks
from hpu_runner.ops.specs import (
    AttentionSpec,
    CacheMaxima,
    ExpertsSpec,
    Fp8,
    MlpSpec,
    Projection,
)

Op: TypeAlias = AttentionSpec | MlpSpec | ExpertsSpec
_Op = TypeVar("_Op", bound=Op)
# The maximum of that name in a calibration, given those that the checkpoint has for it.
Maximum: TypeAlias = Callable[[str, Sequence[float | None]], float | None]

_PARTS = ("attention", "mlp", "experts")  # fields of a block's spec
_SMALLEST, _LARGEST = 1e-20, 1e20  # of a maximum whose scale and its inverse stay finite
_OUTLIER = 16  # times the median of the layers
_SPARED_ONE_IN = 10  # layers, at most
_HOW = "Give --calibration a file that `hpu-runner calibrate` has saved"
_HOW_IF_ZERO = f"{_HOW}. If it is zero for any text, as after pruning, make it 1 in that file"


def in_fp8(spec: _Op, maximum: Maximum) -> _Op:
    """`spec` with `fp8` on all its projections."""
    marks: dict[int, Fp8] = {}
    for name, sharing in _inputs(spec).items():
        mark = Fp8(maximum(name, [p.scales and p.scales.input_max for p in sharing]))
        marks |= {id(projection): mark for projection in sharing}

    def marked(owner: Any, *names: str) -> Any:
        parts = {name: getattr(owner, name) for name in names}
        return replace(owner, **{n: replace(p, fp8=marks[id(p)]) for n, p in parts.items()})

    if isinstance(spec, AttentionSpec):
        key_value = marked(spec.key_value, "key", "value")
        return cast("_Op", replace(marked(spec, "query", "output"), key_value=key_value))
    if isinstance(spec, MlpSpec):
        return cast("_Op", marked(spec, "gate", "up", "down"))
    assert isinstance(spec, ExpertsSpec)
    experts = [marked(mlp, "gate", "up", "down") for mlp in spec.experts]
    return cast("_Op", replace(spec, experts=experts))


def _inputs(spec: Op) -> dict[str, list[Projection]]:
    """An op's projections, by the name that a calibration has for their input."""
    if isinstance(spec, AttentionSpec):
        key_value = [spec.key_value.key, spec.key_value.value] if spec.key_value else []
        return {"qkv": [spec.query, *key_value], "output": [spec.output]}
    if isinstance(spec, MlpSpec):
        return {"gate_up": [*filter(None, (spec.gate, spec.up))], "down": [spec.down]}
    gate_ups = [p for mlp in spec.experts for p in _inputs(mlp)["gate_up"]]
    numbered = enumerate(spec.experts, spec.first_expert)
    return {"experts.gate_up": gate_ups} | {f"experts.{e}.down": [mlp.down] for e, mlp in numbered}


@dataclass
class Fp8Plan:
    """One rank's plan. It is made from headers, and `apply` puts it into each block's spec."""

    path: str | None = None
    calibration: Calibration | None = None
    has_values: bool = True  # a dry run has none, so any scale will do
    cache: bool = False
    ops: set[tuple[int, str]] = field(default_factory=set)  # by layer and part
    kept: Counter[str] = field(default_factory=Counter)  # their weights, by the stored format
    left_out: set[str] = field(default_factory=set)  # parts that `quantization` cannot narrow
    spared: list[int] = field(default_factory=list)  # layers whose MLP has outliers
    used: dict[tuple[int, str], float] = field(default_factory=dict)  # of the calibration
    lacks_scales: bool = False  # some FP8 weights are widened that a calibration would keep

    def apply(self, layer: int, block: BlockSpec) -> BlockSpec:
        changes: dict[str, Any] = {}
        for part in _PARTS:
            if (layer, part) in self.ops:
                changes[part] = in_fp8(getattr(block, part), lambda *x: self._maximum(layer, *x))
        if self.cache:
            spec = changes.get("attention") or cast("Any", block).attention
            heads = (spec.query, spec.key_value.key, spec.key_value.value)
            maxima = (
                cast("float", self._maximum(layer, name, [p.scales and p.scales.output_max]))
                for name, p in zip(CacheMaxima._fields, heads, strict=True)
            )
            changes["attention"] = replace(spec, cache_maxima=CacheMaxima(*maxima))
        return replace(cast("Any", block), **changes) if changes else block

    def _maximum(self, layer: int, name: str, stored: Sequence[float | None]) -> float | None:
        """A calibration beats the checkpoint. Without either, experts find their own."""
        source = "the checkpoint"
        value = None if None in stored else max(filter(None, stored), default=0)
        if self.calibration:
            source, value = f"calibration {self.path}", self.calibration.layers[layer].get(name)
            if value is None:
                raise ConfigError(f"{source} has no scale for {name} in layer {layer}. {_HOW}")
            self.used[layer, name] = value
        if value is None and name.startswith("experts."):
            return None
        if value is None and self.has_values:
            raise ConfigError(
                f"fp8 needs a scale for {name} in layer {layer}, and has none. {_HOW}"
            )
        if value is not None and not _SMALLEST <= value <= _LARGEST:
            problem, how = (f"{value:g}", _HOW) if value else ("zero", _HOW_IF_ZERO)
            raise ConfigError(
                f"in {source}, the largest value of {name} in layer {layer} is {problem}, "
                f"which gives no scale. {how}"
            )
        return value or 1.0


def plan_fp8(checkpoint: Checkpoint, ranks: Ranks, backend: Backend) -> Fp8Plan:
    """Raises `ConfigError` for scales that are missing, unusable or another model's."""
    options = backend.options
    asked, cache = options.quantization == "fp8", options.kv_cache_dtype == "fp8"
    plan = Fp8Plan(options.calibration, has_values=checkpoint.has_values, cache=cache)
    stored = any(spec.format == "fp8" for spec, _ in checkpoint.quantized(ranks))
    if not (asked or cache or (stored and backend.has_fp8)):
        return plan
    backend.block_bytes(checkpoint.cache_layout(ranks))  # refuses an FP8 cache of latents
    outline = checkpoint.outline(ranks)
    if not isinstance(outline, DecoderOnly):
        if asked or cache:
            raise ConfigError(f"fp8 is for decoder-only models, not {checkpoint.info.architecture}")
        return plan
    if options.calibration:
        plan.calibration = _load(options.calibration, checkpoint, outline.num_layers)

    blocks = [outline.block(layer) for layer in range(outline.num_layers)]
    chosen = dict(_choose(plan, blocks, backend))
    # The decode op's recipes do not tell FP8 from bfloat16, so all layers' attention must agree.
    if any((layer, "attention") not in chosen for layer in range(len(blocks))):
        chosen = {place: each for place, each in chosen.items() if place[1] != "attention"}
    if asked and not chosen:
        raise ConfigError(
            f"a Gaudi has no FP8 op for any layer of {checkpoint.info.architecture}. "
            "Leave out --quantization"
        )
    if asked:
        places = ((layer, part) for layer in range(len(blocks)) for part in _PARTS)
        plan.left_out = {
            part
            for layer, part in places
            if getattr(blocks[layer], part, None) and (layer, part) not in chosen
        }
    if plan.calibration:
        plan.spared = [at for at in _outliers(plan.calibration) if chosen.pop((at, "mlp"), None)]
    for place, projections in chosen.items():
        plan.ops.add(place)
        for projection in projections:
            plan.kept[projection.format] += math.prod(projection.shape)
    if plan.has_values:
        for layer, block in enumerate(blocks):  # so that no error waits for the weights
            plan.apply(layer, block)
    return plan


def _choose(
    plan: Fp8Plan, blocks: Sequence[BlockSpec], backend: Backend
) -> Iterator[tuple[tuple[int, str], list[Projection]]]:
    """All ops that can be FP8 if that is asked for, else those stored so that have scales."""
    for layer, block in enumerate(blocks):
        for part in _PARTS:
            spec = getattr(block, part, None)
            if not (isinstance(spec, Op) and backend.takes_fp8(spec)):
                continue
            projections = [p for sharing in _inputs(spec).values() for p in sharing]
            static = all(p.scales and p.scales.input_max is not None for p in projections)
            if backend.options.quantization != "fp8":
                if any(p.format != "fp8" for p in projections):
                    continue
                if not (static or plan.calibration or part == "experts"):
                    plan.lacks_scales = True
                    continue
            yield (layer, part), projections


def _outliers(calibration: Calibration) -> list[int]:
    """Layers whose MLP has massive activations, which one scale for a tensor serves badly."""
    inner = {at: each["down"] for at, each in calibration.layers.items() if "down" in each}
    largest = sorted(inner, key=inner.__getitem__, reverse=True)[: len(inner) // _SPARED_ONE_IN]
    # A maximum that gives no scale is left to be refused.
    return sorted(at for at in largest if _OUTLIER * median(inner.values()) < inner[at] <= _LARGEST)


def _load(path: str, checkpoint: Checkpoint, layers: int) -> Calibration:
    calibration = Calibration.load(Path(path))
    made_for = f"calibration {path} was made for another model"
    if calibration.model:
        made_for += f", {calibration.model[:200]!r}"
    if sorted(calibration.layers) != [*range(layers)]:
        raise ConfigError(
            f"{made_for}: it has scales for {len(calibration.layers)} layers, up to layer "
            f"{max(calibration.layers, default=0)}, and this model has {layers}"
        )
    if checkpoint.has_values and calibration.fingerprint not in (None, checkpoint.fingerprint):
        raise ConfigError(f"{made_for}: the weights differ. Calibrate this one")
    return calibration
