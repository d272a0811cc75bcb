"""From a model's name to a folder: a local one, the hub's cache, or a download."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from hpu_runner.errors import ModelError
from hpu_runner.models.files.json_file import read_object
from hpu_runner.models.files.sentence_files import (
    INPUT_CONFIG,
    MODEL_CONFIG,
    MODULES,
    pooling_files,
)
from hpu_runner.models.files.tensor_files import INDEX, SINGLE, no_weights, weight_files

_HUB_NAME = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)
_SMALL_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    INPUT_CONFIG,
    MODEL_CONFIG,
    MODULES,
    INDEX,
)


class _UnreachableError(ModelError):
    pass


def find_folder(model: str, check_config: Callable[[Path], object]) -> Path:
    """`check_config` gets the folder of a download before any weights, and may refuse it."""
    try:
        folder = Path(model).expanduser()
        if folder.is_dir():
            return folder
        if folder.exists():
            raise ModelError(f"{model} is a file: give the folder that holds config.json")
    except (OSError, RuntimeError) as error:
        raise ModelError(f"cannot open {model!r}: {error}") from None
    if not _HUB_NAME.fullmatch(model):
        raise ModelError(f"{model!r} is neither a folder nor a Hugging Face model name")

    cached = _cached(model)
    if cached and (cached / "tokenizer.json").exists():
        return cached
    try:
        return _download(model, check_config)
    except _UnreachableError:
        if cached is None:
            raise
        return cached


def _cached(model: str) -> Path | None:
    """The cached snapshot, if it has all that decides the model's output."""
    # Importing the hub's download code would cost more than loading a small model does.
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE) / f"models--{model.replace('/', '--')}"
    try:
        folder = repository / "snapshots" / (repository / "refs" / "main").read_text().strip()
        config = read_object(folder / "config.json")
        needed = [*weight_files(folder), *pooling_files(folder)]
    except (OSError, ValueError):
        return None
    if config.get("architectures") == ["BertModel"]:
        needed.append(MODULES)  # transformers caches an embedding model without its pooling
    return folder if all((folder / file).exists() for file in needed) else None


def _download(model: str, check_config: Callable[[Path], object]) -> Path:
    from huggingface_hub import constants, hf_hub_download, model_info

    with _explained(model):
        listing = model_info(model, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    offered = {file.rfilename for file in listing.siblings or ()}
    if "config.json" not in offered:
        raise ModelError(f"{model} has no config.json")
    with _explained(model):
        folder = Path(hf_hub_download(model, "config.json")).parent
    check_config(folder)
    if not offered & {SINGLE, INDEX}:
        raise no_weights(model, offered)

    def fetch(*files: str) -> None:
        for file in filter(offered.__contains__, files):
            with _explained(model):
                hf_hub_download(model, file, revision=folder.name)

    # Weights come last, so that a snapshot which has them has the rest.
    fetch(*_SMALL_FILES)
    fetch(*pooling_files(folder))
    fetch(*([SINGLE] if SINGLE in offered else weight_files(folder)))
    return folder


@contextmanager
def _explained(model: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise ModelError(
            f"{model} is gated: accept its terms on the Hugging Face hub, and set HF_TOKEN"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ModelError(
            f"{model!r} is neither a folder nor a model on the Hugging Face hub "
            "(a private one needs HF_TOKEN)"
        ) from None
    except Exception as error:  # each version of the hub's client has its own HTTP library
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            reason = f"it answered {status}; check the name, HF_TOKEN and HF_ENDPOINT"
        raise _UnreachableError(
            f"{model!r} is not a folder or in the cache, "
            f"and fetching it from the Hugging Face hub failed: {reason}"
        ) from None
