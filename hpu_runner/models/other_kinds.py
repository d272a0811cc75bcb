"""Recognizes, from config.json, the kinds of model that no architecture here can run."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hpu_runner.errors import ModelError
from hpu_runner.models.files.json_file import read_object

# What a model has, and a pattern for the keys and layer types that show it.
_INPUTS = {
    "takes or makes images": (
        r"(vision|visual)(_config|_tower)?|mm_vision_tower|img_processor|image_size|mrope_section"
        r"|backbone_config|num_channels|_diffusers_version"
    ),
    "takes or makes audio": (
        r"(audio|speech)_(\w+_)?(config|processor|encoder)|num_mel_bins|conv_stride|sampling_rate"
    ),
}
_LAYERS = {
    "has linear attention layers": (
        r"linear_attention|linear_attn_config|linear_num_key_heads|attn_type_list|lightning_\w+"
    ),
    "has state-space or recurrent layers": (
        r"mamba\w*|ssm_\w+|state_size|hybrid_override_pattern|lru_width|rescale_every|conv_L_cache"
    ),
    "has sparse attention": r"index_topk|sparse_config|blocksparse_\w+",
}


@contextmanager
def naming_other_kinds(folder: Path, skips_other_inputs: bool) -> Iterator[None]:
    """Replace a refusal by the deeper reason, if config.json shows one.

    The keys alone refuse nothing: a text model cut out of a larger one often keeps them.
    """
    try:
        yield
    except ModelError:
        path = folder / "config.json"
        words = list(_words(read_object(path)))
        reasons = [
            f"{what} ({found[0][:40]})"
            for what, pattern in (_LAYERS if skips_other_inputs else _LAYERS | _INPUTS).items()
            if (found := [word for word in words if re.fullmatch(pattern, word)])
        ]
        if not reasons:
            raise
        raise ModelError(
            f"{path}: this model {' and '.join(reasons)}, which is not implemented"
        ) from None


def _words(values: Mapping[str, Any], depth: int = 2) -> Iterator[str]:
    """The keys that are set and the types of layer, those of nested configs too."""
    for key, value in values.items():
        if value and not key.endswith(("2id", "_map")):  # whose keys are labels or class names
            yield key
            if isinstance(value, dict) and depth:
                yield from _words(value, depth - 1)
            elif isinstance(value, list) and key in ("layer_types", "layers_block_type"):
                yield from map(str, value)
