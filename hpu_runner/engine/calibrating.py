"""Make a calibration from what an engine serves."""

from __future__ import annotations

import json
import math
import os
import tempfile
from pathlib import Path

from hpu_runner import environment
from hpu_runner.config import RunnerConfig
from hpu_runner.errors import ConfigError, ModelError
from hpu_runner.models.calibration import Calibration, largest
from hpu_runner.models.checkpoint import Checkpoint

_LEFT_OUT = (
    *("kv_cache_dtype", "calibration"),
    *("speculative_method", "speculative_model", "num_speculative_tokens"),
)


class Calibrating:
    """Measures all ranks of an engine of `config` that starts and closes within this context."""

    def __init__(self, config: RunnerConfig) -> None:
        if config.data_parallel_size > 1:
            raise ConfigError("calibrate runs one replica: use tensor_parallel_size for more ranks")
        self._checkpoint = Checkpoint.open(config.model, config.revision)
        if self._checkpoint.info.has_source:
            raise ConfigError(
                f"fp8 is for decoder-only models, not {self._checkpoint.info.architecture}"
            )
        narrow = ("quantization",) if config.quantization == "fp8" else ()
        self.config = config.replace(**dict.fromkeys(_LEFT_OUT + narrow))
        self._ranks: list[list[dict[str, float]]] = []

    def __enter__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="hpu-runner-")
        os.environ[environment.MEASURE_INTO.name] = self._folder.name

    def __exit__(self, *_: object) -> None:
        del os.environ[environment.MEASURE_INTO.name]
        with self._folder as folder:
            self._ranks = [json.loads(file.read_bytes()) for file in Path(folder).iterdir()]

    def result(self) -> Calibration:
        if len(self._ranks) != self.config.tensor_parallel_size:
            raise ConfigError("not every rank left its measurements: they must share a machine")
        found = [
            (layer, name, value)
            for rank in self._ranks
            for layer, maxima in enumerate(rank)
            for name, value in maxima.items()
        ]
        for layer, name, value in found:
            if not math.isfinite(value):
                raise ModelError(f"the model has {value} in {name} of layer {layer}")
        by_layer = largest(found)
        layers = {layer: by_layer.get(layer, {}) for layer in range(len(self._ranks[0]))}
        return Calibration(layers, Path(self.config.model).name, self._checkpoint.fingerprint)
