"""A calibration: the largest magnitudes that a model's layers saw, from which FP8 takes its scales.

In a layer, `qkv`, `output`, `gate_up` and `down` name the inputs of those projections, and
`queries`, `keys` and `values` what attention gets. Routed experts share `experts.gate_up`, and
expert e has `experts.e.down`.
"""

from __future__ import annotations

import json
import re
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from hpu_runner.errors import ConfigError
from hpu_runner.validation import Float, Int, Settings

VERSION = 1
_MOST_BYTES = 2**26
_NUMBER = r"[-+]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|inf|nan)"
_FASTDEPLOY_LINE = re.compile(
    rf"\S*?\blayers\.([0-9]{{1,6}})\.(\S+)\.activation_scale\t({_NUMBER})"
)
_FASTDEPLOY_NAMES = {
    "self_attn.qkv_proj": "qkv",
    "self_attn.q_matmul": "queries",
    "self_attn.cachek_matmul": "keys",
    "self_attn.cachev_matmul": "values",
    "self_attn.o_proj": "output",
    "mlp.up_gate_proj": "gate_up",
    "mlp.down_proj": "down",
    "mlp.experts.up_gate_proj": "experts.gate_up",
}


class _Saved(Settings):
    """The JSON that `calibrate` saves."""

    _error = ConfigError

    version: Int
    model: str
    fingerprint: str
    layers: list[dict[str, Float]]


@dataclass(frozen=True)
class Calibration:
    """The maxima of each layer, by name. FastDeploy's file does not say whose they are."""

    layers: Mapping[int, Mapping[str, float]]
    model: str | None = None
    fingerprint: str | None = None  # `Checkpoint.fingerprint`

    @classmethod
    def load(cls, path: Path) -> Calibration:
        """A file that `calibrate` saved, or FastDeploy's measurements."""
        try:
            with path.open("rb") as file:
                content = file.read(_MOST_BYTES + 1)
            if len(content) > _MOST_BYTES:
                raise ConfigError("it is too large to be one")
            text = content.decode("utf-8-sig")
            return _from_json(text) if text.lstrip().startswith("{") else _from_fastdeploy(text)
        except OSError as error:
            raise ConfigError(f"calibration {path}: {error.strerror}") from None
        except (ConfigError, ValueError, RecursionError) as error:
            raise ConfigError(f"calibration {path}: {error}") from None

    def to_json(self) -> str:
        layers = [dict(self.layers[index]) for index in range(len(self.layers))]
        saved = {"version": VERSION, "model": self.model, "fingerprint": self.fingerprint}
        return json.dumps(saved | {"layers": layers}, indent=1) + "\n"


def largest(found: Iterable[tuple[int, str, float]]) -> dict[int, dict[str, float]]:
    """Maxima by layer and name, of measurements that may repeat, as those of several ranks do."""
    layers: dict[int, dict[str, float]] = {}
    for layer, name, value in found:
        known = layers.setdefault(layer, {}).setdefault(name, value)
        if value > known or value != value:  # a NaN stays, to be reported
            layers[layer][name] = value
    return layers


def _from_json(text: str) -> Calibration:
    content = json.loads(text)
    if "version" not in content or "layers" not in content:
        raise ConfigError("not a calibration; `hpu-runner calibrate` saves one")
    if content["version"] != VERSION:
        version = reprlib.repr(content["version"])
        raise ConfigError(f"it has version {version}; this release reads {VERSION}")
    saved = _Saved(**content)
    return Calibration(dict(enumerate(saved.layers)), saved.model, saved.fingerprint)


def _from_fastdeploy(text: str) -> Calibration:
    found = []
    for number, line in enumerate(text.splitlines(), 1):
        if match := _FASTDEPLOY_LINE.fullmatch(line.strip()):
            module = match[2].replace("shared_experts.", "")
            name = re.sub(r"^mlp\.(experts\.[0-9]+\.down)_proj$", r"\1", module)
            found.append((int(match[1]), _FASTDEPLOY_NAMES.get(name, name), float(match[3])))
        elif line.strip():
            raise ConfigError(
                f"it is not JSON, and line {number} is not one of FastDeploy's measurements"
            )
    if not found:
        raise ConfigError("it is empty")
    return Calibration(largest(found))
