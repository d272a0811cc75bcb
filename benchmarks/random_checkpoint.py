"""A checkpoint of random bfloat16 weights, for any config.json that the runner takes."""

import functools
import json
import math

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from hpu_runner.models.checkpoint import read_config
from hpu_runner.models.weight_reader import ALL, WeightReader
from hpu_runner.ops.groups import Ranks


class _ShapeRecorder(WeightReader):
    def __init__(self, folder, layout):
        super().__init__(folder, {}, Ranks().tensor, headers_only=True, layout=layout)
        self.shapes = {}

    def tensor(self, name, *shape, part=(ALL,)):
        place = self._layout.place(name, shape[0])
        self.shapes[place.name] = (place.before + shape[0] + place.after, *shape[1:])
        return np.broadcast_to(np.float32(0), shape)[part]


@functools.cache
def _noise(inputs):
    """A prime number of values, so that no two rows cut from their repeats are alike."""
    values = np.random.default_rng(inputs).standard_normal(1_000_003, np.float32)
    return (values / math.sqrt(inputs)).astype(ml_dtypes.bfloat16)


def write_random(config, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    architecture, parsed = read_config(folder)
    recorder = _ShapeRecorder(folder, architecture.tensor_layout(parsed, {}))
    architecture(parsed, recorder, Ranks(), 1).read_all()
    starts, tensors = np.random.default_rng(0), {}
    for name, shape in recorder.shapes.items():
        values = np.resize(np.roll(_noise(shape[-1]), starts.integers(10**6)), shape)
        tensors[name] = values + values.dtype.type(1) if "norm" in name else values
    save_file(tensors, folder / "model.safetensors")
    return folder
