"""What `verify` needs for FP8: scales for the ops' cases, and the checks that are its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hpu_runner.config import RunnerConfig
from hpu_runner.engine.calibrating import Calibrating
from hpu_runner.engine.engine import Engine
from hpu_runner.model_runner.sampling_params import SamplingParams
from hpu_runner.models.fp8_plan import Fp8Plan, in_fp8
from hpu_runner.ops.cache_layout import CacheLayout
from hpu_runner.ops.contract import Backend
from hpu_runner.ops.specs import (
    AttendSpec,
    AttentionSpec,
    CacheMaxima,
    ExpertsSpec,
    KeyValueSpec,
    MlpSpec,
)
from hpu_runner.verify.bench import Bench
from hpu_runner.verify.noise import wrap_ops
from hpu_runner.verify.report import Check, crashed, judged

# The cases' values are of about unit size. The maxima differ, so that swapped scales show.
_CACHE_MAXIMA = CacheMaxima(queries=12, keys=24, values=6)
_INPUT_MAXIMA = {"qkv": 6.0, "output": 3.0, "gate_up": 6.0, "down": 48.0}
# Times a calibration's maximum. Above these a value saturates, and below them most are subnormal.
_MOST, _LEAST = 4.0, 1 / 256
_TOKENS = 128  # of each text


class Narrowing:
    """Has `backend` make its ops in FP8, as far as its options ask and it can.

    `options` are the back end's, less any FP8 that no op so far has used.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend, self.options = backend, backend.options
        if self.options.quantization == "fp8":
            self.options = replace(self.options, quantization=None)
        if self.options.kv_cache_dtype == "fp8":
            self.options = replace(self.options, kv_cache_dtype="auto")
        if self.options != backend.options:
            for kind in ("attend", "attention", "mlp", "experts"):
                wrap_ops(backend, kind, self._make)

    def _make(self, make: Callable[[Any], Any], spec: Any) -> Any:
        options, is_large = self._backend.options, type(spec) is not AttendSpec
        if options.quantization == "fp8" and is_large and self._backend.takes_fp8(spec):
            spec = in_fp8(spec, lambda name, _: _INPUT_MAXIMA[name.rpartition(".")[2]])
            self.options = replace(self.options, quantization="fp8")
        if options.kv_cache_dtype == "fp8" and isinstance(spec, AttendSpec):
            spec = replace(spec, cache_maxima=_CACHE_MAXIMA)
            self.options = replace(self.options, kv_cache_dtype="fp8")
        return make(spec)


def check_saturation(backend: Backend) -> Check:
    """Values far beyond every scale must give finite results. The vendor's source does not say."""
    name, bench = "FP8 saturates", Bench(backend, padded=False)
    Narrowing(backend)
    hidden, size, linear = 192, 128, bench.projection

    def mlp() -> MlpSpec:
        return MlpSpec(linear(size, hidden), linear(hidden, size), linear(size, hidden))

    try:
        attention = backend.attention(
            AttentionSpec(
                linear(size, hidden),
                KeyValueSpec(linear(size, hidden), linear(size, hidden)),
                linear(hidden, size),
                num_heads=1,
                num_kv_heads=1,
                head_dim=size,
                scale=size**-0.5,
                cache_layer=0,
            )
        )
        routed = ExpertsSpec(
            router=linear(2, hidden).weight, top_k=1, normalize=True, experts=[mlp(), mlp()]
        )
        ops = {
            "the MLP": backend.mlp(mlp()),
            "experts": backend.experts(routed),
            "experts after a router": backend.experts(replace(routed, weight_scale=2.0)),
        }
        bench.allocate_cache(CacheLayout.uniform(1, 1, size))
        x = backend.from_host(bench.values(5, hidden, scale=1000))
        results = {what: bench.read(op(x)) for what, op in ops.items()}
        for what, runs in (("prefill", ([(0, 0, 5)], [])), ("decode", ([], [(0, 5, 1)]))):
            meta = bench.upload(*runs)
            results[what] = bench.read(attention(x[: meta.shape.tokens], meta))
    except Exception as error:  # whatever a device throws belongs in the report
        return crashed(name, error)
    wrong = [what for what, values in results.items() if not np.isfinite(values).all()]
    detail = f"{', '.join(wrong)} gave NaN or infinity" if wrong else "all results are finite"
    return judged(name, not wrong, f"{detail}, for inputs 1,000 times too large")


def check_calibration(config: RunnerConfig, plan: Fp8Plan, texts: Sequence[list[int]]) -> Check:
    """Each scale in use, against what the reference measures. In a deep model, one wrong scale
    may do less than FP8's rounding does in all the layers."""
    assert plan.calibration and config.max_model_len
    kept = {key: getattr(config, key) for key in ("model", "revision", "dtype", "max_model_len")}
    calibrating = Calibrating(RunnerConfig(**kept, backend="reference", max_num_seqs=1))
    prompts = [text[: min(_TOKENS, config.max_model_len - 1)] for text in texts]
    with calibrating, Engine(calibrating.config) as engine:
        engine.generate(prompts, SamplingParams(max_tokens=1))
    measured = calibrating.result().layers
    ratios = {
        f"{name} in layer {layer}": measured[layer][name] / maximum
        for (layer, name), maximum in plan.used.items()
        # FastDeploy measures an expert on its own tokens alone.
        if plan.calibration.model or not name.endswith(".down")
    }
    least, most = (pick(ratios, key=ratios.__getitem__) for pick in (min, max))
    detail = (
        f"{len(ratios)} scales: values reach {ratios[least]:.2g} ({least}) to {ratios[most]:.2g} "
        f"({most}) times their maxima, of {_LEAST:.2g} to {_MOST:g} allowed"
    )
    passed = ratios[least] >= _LEAST and ratios[most] <= _MOST
    return judged("calibration", passed, detail, least=ratios[least], most=ratios[most])
