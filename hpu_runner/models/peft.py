"""Reads a LoRA adapter from a folder that PEFT saved, and checks it against a model."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import regex
from pydantic import Field, field_validator

from hpu_runner.errors import ModelError
from hpu_runner.models.files.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from hpu_runner.models.files.json_file import read_object
from hpu_runner.models.files.tensor_files import (
    DTYPES,
    MappedTensors,
    Stored,
    no_weights,
    read_header,
)
from hpu_runner.models.model_config import Fields, NotImplementedFlag, Size
from hpu_runner.ops.lora import Adapter, Factors, Target
from hpu_runner.validation import Float

_T = TypeVar("_T")

_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
# Classes and versions of transformers put a decoder's layers under different names.
_ROOT = re.compile(r"^((model|language_model|transformer)\.)*")
_SEES_IMAGES = re.compile(r"\b(vision_tower|multi_modal_projector)\.")  # no text passes those
# An update stays below this, like any weight that a card runs unguarded: see nan_guard.py.
_LARGEST = 2.0**13
_LAST_PARTS = r"(.*\.)?({})"
_MATCH_SECONDS = 0.5


class PeftConfig(Fields):
    """adapter_config.json. Defaults are PEFT's."""

    peft_type: Literal["LORA"]
    base_model_name_or_path: str = ""
    r: Size = 8
    lora_alpha: Float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Size] = Field(default_factory=dict)
    alpha_pattern: dict[str, Float] = Field(default_factory=dict)
    target_modules: tuple[str, ...] | str = ()
    exclude_modules: Any = None
    layers_to_transform: Any = None

    bias: Literal["none"] = "none"
    init_lora_weights: Any = True
    alora_invocation_tokens: NotImplementedFlag = False
    arrow_config: NotImplementedFlag = False
    kasa_config: NotImplementedFlag = False
    layer_replication: NotImplementedFlag = False
    lora_bias: NotImplementedFlag = False
    modules_to_save: NotImplementedFlag = False
    monteclora_config: NotImplementedFlag = False
    target_parameters: NotImplementedFlag = False
    trainable_token_indices: NotImplementedFlag = False
    use_bdlora: NotImplementedFlag = False
    use_dora: NotImplementedFlag = False
    use_qalora: NotImplementedFlag = False

    @classmethod
    def read(cls, folder: Path) -> PeftConfig:
        return cls.parse(read_object(folder / ADAPTER_CONFIG), folder / ADAPTER_CONFIG)

    @property
    def highest_rank(self) -> int:
        return max([self.r, *self.rank_pattern.values()])

    def rank(self, module: str) -> int:
        return _first_match(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        alpha, rank = _first_match(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def surely_updates(self, module: str) -> bool:
        """False also where a pattern or a choice of layers decides."""
        chooses = self.exclude_modules or self.layers_to_transform not in (None, [])
        if chooses or isinstance(self.target_modules, str):
            return False
        return any(f".{module}".endswith(f".{name}") for name in self.target_modules)

    @field_validator("init_lora_weights")
    @classmethod
    def _keeps_the_base(cls, value: object) -> object:
        if value not in (True, False, "gaussian", "eva", "orthogonal", "nora", "mica"):
            raise ValueError("changes the base model's weights; convert it to a plain LoRA")
        return value

    @field_validator("rank_pattern", "alpha_pattern")
    @classmethod
    def _are_patterns(cls, patterns: dict[str, _T]) -> dict[str, _T]:
        try:
            for key in patterns:
                re.compile(_LAST_PARTS.format(key))
        except re.error as error:
            raise ValueError(f"a key is no regular expression ({error.msg})") from None
        return patterns


def read_adapter(folder: Path, targets: Sequence[Target], max_rank: int) -> Adapter:
    """One rank's share of the adapter, copied, so that the files may change afterwards.

    Every rank checks all of it, so they all accept it or all raise `ModelError`.
    """
    config = PeftConfig.read(folder)
    by_module: dict[str, list[Target]] = {}
    for target in targets:
        by_module.setdefault(_ROOT.sub("", target.module), []).append(target)
    made_for = config.base_model_name_or_path[:200]
    another = f"{folder} is an adapter for another model" + (made_for and f" ({made_for})")

    adapter, files = dict[Target, Factors](), MappedTensors()
    for module, (stored_a, stored_b) in _stored_factors(folder).items():
        if not (parts := by_module.get(_ROOT.sub("", module))):
            raise ModelError(
                f"{folder} updates {module}, which this model lacks or cannot adapt: adapters "
                "run on the projections of attention and MLPs, but for routed experts and latents"
            )
        rank, (outputs, inputs) = config.rank(module), parts[0].shape
        if (stored_b.shape[0], stored_a.shape[1]) != (outputs, inputs):
            raise ModelError(
                f"{another}: its {module} has {stored_a.shape[1]} inputs and "
                f"{stored_b.shape[0]} outputs, and this model's {inputs} and {outputs}"
            )
        if not stored_a.shape[0] == stored_b.shape[1] == rank:
            raise ModelError(f"{folder}: {module} lacks the rank {rank} of {ADAPTER_CONFIG}")
        if rank > max_rank:
            raise ModelError(f"{folder}: {module} has rank {rank}, and max_lora_rank is {max_rank}")
        whole = Factors(files.view(stored_a), files.view(stored_b), config.scale(module))
        if not _is_moderate(whole):
            raise ModelError(f"{folder}: the weights of {module} are huge or not finite")
        adapter |= {target: _share(whole, target) for target in parts}

    for target in targets:
        if target not in adapter and config.surely_updates(target.module):
            raise ModelError(f"{another}: it has no weights for {target.module}, which it targets")
    return adapter


def _stored_factors(folder: Path) -> dict[str, tuple[Stored, Stored]]:
    """A and B, by module."""
    path = folder / ADAPTER_WEIGHTS
    if not path.is_file():
        raise no_weights(folder, [file.name for file in folder.iterdir()], ADAPTER_WEIGHTS)
    found: dict[str, dict[str, Stored]] = {}
    for name, stored in read_header(path).items():
        if _SEES_IMAGES.search(name):
            continue
        if not (match := _FACTOR.fullmatch(name)):
            raise ModelError(f"{path} has {name}; only lora_A and lora_B weights are implemented")
        if stored.dtype not in DTYPES or len(stored.shape) != 2:
            raise ModelError(f"{path}: {name} should be a matrix of float32, float16 or bfloat16")
        found.setdefault(match[1], {})[match[2]] = stored
    if not found:
        raise ModelError(f"{path} has no weights for a language model")
    for module, pair in found.items():
        if len(pair) < 2:
            raise ModelError(f"{path} has only one of lora_A and lora_B for {module}")
    return {module: (pair["A"], pair["B"]) for module, pair in found.items()}


def _first_match(patterns: Mapping[str, _T], module: str, default: _T) -> _T:
    """As in PEFT, a pattern matches a name's last parts."""
    for key, value in patterns.items():
        try:  # `re` has no time limit, and a server loads adapters while it serves
            if regex.fullmatch(_LAST_PARTS.format(key), module, timeout=_MATCH_SECONDS):
                return value
        except TimeoutError:
            raise ModelError(f"{ADAPTER_CONFIG}: the pattern {key[:80]!r} is too slow") from None
    return default


def _is_moderate(factors: Factors) -> bool:
    """A card multiplies each token by every seat's factors, so an overflow would reach them all."""
    with np.errstate(all="ignore"):
        a, b = np.abs(factors.a.astype(np.float32)).max(axis=1), np.abs(factors.scaled_b())
        return all((values <= _LARGEST).all() for values in (a, b, (b * a).sum(axis=1)))


def _share(whole: Factors, target: Target) -> Factors:
    """Copies. Ranks that split the inputs add up their updates with their products."""
    return Factors(whole.a.take(target.columns, 1), whole.b.take(target.rows, 0), whole.scale)
