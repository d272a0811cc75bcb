"""From a model's name to a folder: a local one, the hub's cache, or a download."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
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
from hpu_runner.models.files.tokenizer_config import (
    SENTENCEPIECE,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    WORD_LIST,
    reads_sentencepiece,
    reads_word_list,
)

_HUB_NAME = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)
_ENCODERS = ("bert", "roberta", "xlm-roberta", "mpnet", "distilbert")
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_GENERATION_CONFIG = "generation_config.json"
_OPTIONAL_FILES = (_GENERATION_CONFIG, *TOKENIZER_FILES, INPUT_CONFIG, MODEL_CONFIG, MODULES)

_log = logging.getLogger("hpu_runner")


def find_folder(model: str, revision: str | None, check_config: Callable[[Path], object]) -> Path:
    """The model's folder, as an absolute path, since the program may change its own.

    `check_config` gets the folder of a download before any weights, and may refuse it.
    """
    if folder := _local(model, revision):
        return folder
    cached = _cached(model, revision)
    unknown = _unknown_files(model, cached) if cached else []
    if cached and not unknown:
        return cached
    try:
        # A cached model is completed, and never updated.
        return _download(model, cached.name if cached else revision, check_config)
    except ModelError:  # offline, or without the token that fetched it
        if cached is None or not _runs_without(cached, unknown):
            raise
        return cached


def find_config_folder(model: str, revision: str | None) -> Path:
    """A folder with the model's config.json. Nothing else is downloaded."""
    if folder := _local(model, revision):
        return folder
    from huggingface_hub import hf_hub_download

    with _explained(model):
        return Path(hf_hub_download(model, "config.json", revision=revision)).parent


def find_adapter_folder(adapter: str) -> Path:
    """A PEFT adapter's folder: a local one, the hub's cache, or a download."""
    if folder := _local(adapter, None, ADAPTER_CONFIG):
        return folder
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    with _explained(adapter):
        cached = try_to_load_from_cache(adapter, ADAPTER_WEIGHTS)
        commit = Path(cached).parent.name if isinstance(cached, str) else None
        folder = Path(hf_hub_download(adapter, ADAPTER_CONFIG, revision=commit)).parent.absolute()
        hf_hub_download(adapter, ADAPTER_WEIGHTS, revision=folder.name)
    return folder


def _local(model: str, revision: str | None, config: str = "config.json") -> Path | None:
    """The folder that `model` names, or None if it can be a name on the hub."""
    try:
        folder = Path(model).expanduser()
        if folder.is_dir():
            if revision:
                raise ModelError(f"{model} is a folder, and only a model on the hub has a revision")
            return folder.absolute()
        if folder.exists():
            raise ModelError(f"{model} is a file: give the folder that holds {config}")
    except (OSError, RuntimeError) as error:
        raise ModelError(f"cannot open {model!r}: {error}") from None
    if not _HUB_NAME.fullmatch(model):
        raise ModelError(f"{model!r} is neither a folder nor a Hugging Face model name")
    return None


def _cached(model: str, revision: str | None) -> Path | None:
    """The cached snapshot, if it has the config and the weights."""
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(model, "config.json", revision=revision)
        if not isinstance(config, str):
            return None
        folder = Path(config).parent.absolute()
        needed = [*weight_files(folder), *pooling_files(folder)]
    except (OSError, ValueError):
        return None
    return folder if all((folder / file).exists() for file in needed) else None


def _unknown_files(model: str, folder: Path) -> list[str]:
    """The optional files that the cache neither holds nor knows the model to lack."""
    from huggingface_hub import try_to_load_from_cache

    look_up = partial(try_to_load_from_cache, model, revision=folder.name)
    return [file for file in _optional_files(folder) if look_up(file) is None]


def _optional_files(folder: Path) -> tuple[str, ...]:
    return (*_OPTIONAL_FILES, WORD_LIST) if reads_word_list(folder) else _OPTIONAL_FILES


def _runs_without(folder: Path, unknown: list[str]) -> bool:
    """Whether a snapshot will do as it is. Names the files that most models have and it lacks."""
    config = read_object(folder / "config.json")
    is_encoder = config.get("model_type") in _ENCODERS
    classifies = "ForSequenceClassification" in str(config.get("architectures"))
    if is_encoder and not classifies and MODULES in unknown:
        return False  # transformers caches an embedding model without its pooling
    usual = [TOKENIZER_CONFIG] if is_encoder else [_GENERATION_CONFIG, TOKENIZER_CONFIG]
    if missed := " and ".join(file for file in usual if file in unknown):
        _log.warning("the cached model runs without %s, which the hub could not supply", missed)
    return True


def _download(model: str, revision: str | None, check_config: Callable[[Path], object]) -> Path:
    from huggingface_hub import constants, hf_hub_download, model_info

    with _explained(model):
        listing = model_info(model, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    offered = {file.rfilename for file in listing.siblings or ()}
    if "config.json" not in offered:
        raise ModelError(f"{model} has no config.json")
    with _explained(model):
        folder = Path(hf_hub_download(model, "config.json", revision=revision)).parent.absolute()
    check_config(folder)
    if not offered & {SINGLE, INDEX}:
        raise no_weights(model, offered)

    def fetch(*files: str) -> None:
        for file in filter(offered.__contains__, files):
            with _explained(model):
                hf_hub_download(model, file, revision=folder.name)

    # Weights come last, so that a snapshot which has them has the rest.
    fetch(*_OPTIONAL_FILES, INDEX)
    if reads_sentencepiece(folder):
        fetch(SENTENCEPIECE)
    if reads_word_list(folder):
        fetch(WORD_LIST)
    fetch(*pooling_files(folder))
    fetch(*([SINGLE] if SINGLE in offered else weight_files(folder)))
    _record_absent(folder, [file for file in _optional_files(folder) if file not in offered])
    return folder


def _record_absent(snapshot: Path, files: list[str]) -> None:
    """Leave the cache's own mark for a file that does not exist.

    The client leaves it only after a header that mirrors drop, and every start would ask again.
    """
    for file in files:
        mark = snapshot.parent.parent / ".no_exist" / snapshot.name / file
        with suppress(OSError):  # a read-only cache
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()


@contextmanager
def _explained(model: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise ModelError(
            f"{model} is gated: accept its terms on the Hugging Face hub, and set HF_TOKEN"
        ) from None
    except errors.RevisionNotFoundError:
        raise ModelError(f"{model} has no such revision on the Hugging Face hub") from None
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
        raise ModelError(
            f"{model!r} is not a folder or in the cache, "
            f"and fetching it from the Hugging Face hub failed: {reason}"
        ) from None
