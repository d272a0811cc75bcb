"""How an embedding model pools, from the files that sentence-transformers saves beside it."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from hpu_runner.errors import ModelError
from hpu_runner.models.files.json_file import inside, read_json, read_object
from hpu_runner.models.info import Pooling

MODULES = "modules.json"
_MODES: dict[str, Literal["first", "last", "mean"]] = {
    "cls": "first",
    "cls_token": "first",
    "mean": "mean",
    "mean_tokens": "mean",
    "lasttoken": "last",
}


def _modules(folder: Path) -> list[tuple[str, Path]]:
    """Each module's class name, and its config file from the folder."""
    path = folder / MODULES
    if not path.exists():
        return []
    listed = read_json(path)
    if not isinstance(listed, list) or not all(isinstance(module, dict) for module in listed):
        raise ModelError(f"{path} should hold a list of modules")
    return [
        (
            str(module.get("type")).rpartition(".")[2],
            Path(inside(module.get("path") or "", path), "config.json"),
        )
        for module in listed
    ]


def pooling_files(folder: Path) -> list[str]:
    return [file.as_posix() for kind, file in _modules(folder) if kind == "Pooling"]


def read_pooling(folder: Path) -> Pooling:
    modules = _modules(folder)
    if not modules:
        return Pooling("mean")  # what sentence-transformers does with a bare encoder
    kinds = [kind for kind, _ in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise ModelError(
            f"{folder / MODULES} has the modules {', '.join(kinds)}; only Transformer, Pooling "
            "and optionally Normalize are implemented"
        )
    path = folder / modules[1][1]
    config = read_object(path)
    prefix = "pooling_mode_"
    flags = [key[len(prefix) :] for key, on in config.items() if key.startswith(prefix) and on]
    named = config.get("pooling_mode", flags)
    mode = " + ".join(map(str, named)) if isinstance(named, list) else str(named)
    if mode not in _MODES:
        raise ModelError(
            f"{path}: pooling mode {mode!r} is not implemented; cls, mean and lasttoken are"
        )
    return Pooling(_MODES[mode], normalize="Normalize" in kinds)


def read_trained_length(folder: Path) -> int | None:
    """The most tokens that the model was tuned to embed, which may be fewer than its positions."""
    path = folder / "sentence_bert_config.json"
    length = read_object(path, optional=True).get("max_seq_length")
    if length is not None and (type(length) is not int or length < 2):
        raise ModelError(f"{path}: max_seq_length should be an integer above 1, got {length!r}")
    return length
