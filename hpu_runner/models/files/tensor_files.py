"""The safetensors files of a checkpoint: every header at once, and data only when asked for."""

from __future__ import annotations

import json
import math
import mmap
import weakref
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from hpu_runner.errors import ModelError
from hpu_runner.models.files.json_file import inside, read_object, refuse_lfs_pointer
from hpu_runner.ops.specs import Weights

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
DTYPES: dict[str, np.dtype[Any]] = {
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
}
# With those in which quantized checkpoints keep their codes.
ALL_DTYPES = DTYPES | {
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "I8": np.dtype(np.int8),
    "U8": np.dtype(np.uint8),
    "I32": np.dtype(np.int32),
}
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pdparams")
_RUN = 2**21


class Stored(NamedTuple):
    """Where a tensor lies in a file, from that file's header."""

    path: Path
    offset: int
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]


def weight_files(folder: Path) -> list[str]:
    """The names of the files that should hold the weights."""
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return [SINGLE]
    weight_map = read_object(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelError(f"{folder / INDEX} has no weight_map")
    return sorted({inside(file, folder / INDEX) for file in weight_map.values()})


def no_weights(
    where: object, files: Collection[str], wanted: str = f"{SINGLE} or {INDEX}"
) -> ModelError:
    for file in sorted(files):
        if file.endswith(_PICKLES) and file != "training_args.bin":
            return ModelError(
                f"{where} has only pickled weights ({file}), which can run code and are never "
                "loaded: convert them to safetensors"
            )
    return ModelError(f"{where} has no weights: there is no {wanted}")


def read_headers(folder: Path) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for file in weight_files(folder):
        if not (folder / file).is_file():
            if file == SINGLE:
                raise no_weights(folder, [path.name for path in folder.iterdir()])
            raise ModelError(f"{folder} lacks the shard {file}, which {INDEX} lists")
        for name, stored in read_header(folder / file).items():
            if tensors.setdefault(name, stored) is not stored:
                raise ModelError(f"tensor {name} is in both {tensors[name].path} and {file}")
    return tensors


def read_header(path: Path) -> dict[str, Stored]:
    try:
        with path.open("rb") as file:
            refuse_lfs_pointer(path, file.peek())
            # The library checks every offset against the file, but does not give them out.
            with safe_open(path, "numpy"):
                length = int.from_bytes(file.read(8), "little")
                header = json.loads(file.read(length))
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror or error}") from None
    except SafetensorError as error:
        raise ModelError(f"{path} is cut short or damaged ({error}): fetch it again") from None
    header.pop("__metadata__", None)
    return {
        name: Stored(path, 8 + length + at["data_offsets"][0], at["dtype"], tuple(at["shape"]))
        for name, at in header.items()
    }


class MappedTensors:
    """Tensors as read-only views of their files.

    Only the pages that someone touches are read, and they leave this process's memory as soon
    as the last view of the tensor is dropped.
    """

    def __init__(self) -> None:
        self._maps: dict[Path, mmap.mmap] = {}

    def view(self, stored: Stored) -> Weights:
        if stored.path not in self._maps:
            with stored.path.open("rb") as file:
                self._maps[stored.path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapped = self._maps[stored.path]
        dtype = ALL_DTYPES[stored.dtype]
        flat = np.frombuffer(mapped, dtype, math.prod(stored.shape), stored.offset)
        # The kernel maps pages in runs, so some on either side came in with these.
        start = max(0, stored.offset // _RUN - 1) * _RUN
        length = stored.offset + flat.nbytes + _RUN - start
        weakref.finalize(flat, mapped.madvise, mmap.MADV_DONTNEED, start, length)
        return flat.reshape(stored.shape)
