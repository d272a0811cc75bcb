"""A digest of a checkpoint that is quick at any size, since it samples the weights."""

from __future__ import annotations

import hashlib
import json
import math
import zlib
from collections.abc import Mapping
from pathlib import Path

from hpu_runner.models.files.json_file import read_object
from hpu_runner.models.files.tensor_files import Stored

_SAMPLED_TENSORS = 256
_SAMPLED_BYTES = 256


def sampled_digest(folder: Path, tensors: Mapping[str, Stored]) -> str:
    """Of config.json, of every tensor's name, type and shape, and of some tensors' first bytes."""
    shapes = {name: (stored.dtype, stored.shape) for name, stored in tensors.items()}
    outline = json.dumps([read_object(folder / "config.json"), shapes], sort_keys=True)
    digest = hashlib.sha256(outline.encode())
    shuffled = sorted(tensors, key=lambda name: (zlib.crc32(name.encode()), name))
    for name in shuffled[:_SAMPLED_TENSORS]:
        with tensors[name].path.open("rb") as file:
            file.seek(tensors[name].offset)
            digest.update(file.read(min(math.prod(tensors[name].shape), _SAMPLED_BYTES)))
    return digest.hexdigest()[:16]
