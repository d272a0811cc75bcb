"""How a model embeds, reranks or classifies, by its config and sentence-transformers' files."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from hpu_runner.errors import ModelError
from hpu_runner.models.files.json_file import read_object
from hpu_runner.models.files.sentence_files import has_pooling, read_pooling, with_text_rules
from hpu_runner.models.files.tensor_files import Stored
from hpu_runner.models.info import ModelInfo, Pooling
from hpu_runner.models.model_config import ModelConfig


def as_embedder(folder: Path, info: ModelInfo) -> ModelInfo:
    """Without files for its pooling it gives the mean, as in sentence-transformers."""
    info = with_text_rules(folder, info)
    pooling = read_pooling(folder, has_prefix=bool(info.text_prefix)) or Pooling("mean")
    if pooling.mode == "first" and not info.is_encoder:
        raise ModelError(f"{folder}: cls pooling is of no use in a causal model")
    return replace(info, job="embed", pooling=pooling, eos_token_ids=())


def as_classifier(folder: Path, info: ModelInfo, config: ModelConfig) -> ModelInfo:
    """With one label it is a reranker."""
    pad = config.pad_token_id
    return replace(
        with_text_rules(folder, info),
        job="rerank" if len(config.labels) == 1 else "classify",
        pooling=Pooling("first" if info.is_encoder else "last"),
        labels=config.labels,
        problem_type=config.problem_type if isinstance(config.problem_type, str) else None,
        pad_token_id=pad if isinstance(pad, int) and not info.is_encoder else None,
        eos_token_ids=(),
    )


def as_stored(
    folder: Path, config: ModelConfig, tensors: dict[str, Stored]
) -> tuple[ModelConfig, dict[str, Stored]]:
    """A decoder's config and tensors, mended where an embedding model was saved without its head.

    Its tensors then lack their prefix, and config.json may still name the language model.
    """
    bare = "embed_tokens.weight" in tensors
    if bare:
        tensors = {f"model.{name}": stored for name, stored in tensors.items()}
    headless = bare or not (
        "lm_head.weight" in tensors or getattr(config, "tie_word_embeddings", True)
    )
    if config.generates and headless and has_pooling(folder):
        name = re.sub("For[A-Z].*|(LMHead)?Model$", "", "".join(config.architectures[:1]))
        config = config.model_copy(update={"architectures": (f"{name}Model",)})
    return config, tensors


def with_decoder_jobs(folder: Path, info: ModelInfo, config: ModelConfig) -> ModelInfo:
    """`info`, which describes a decoder as a language model, for the head that it really has."""
    if not config.generates:
        _require_causal(folder)
        return (
            as_classifier(folder, info, config) if config.classifies else as_embedder(folder, info)
        )
    try:
        if not has_pooling(folder):
            return info
        _require_causal(folder)
        embedder = as_embedder(folder, info)
    except ModelError as error:  # it can still generate
        return replace(info, why_no_pooling=str(error))
    return replace(
        embedder, job="generate", max_positions=info.max_positions, eos_token_ids=info.eos_token_ids
    )


def _require_causal(folder: Path) -> None:
    path = folder / "config.json"
    values = read_object(path)
    if values.get("is_causal") is False or values.get("use_bidirectional_attention"):
        raise ModelError(f"{path}: a decoder that attends in both directions is not implemented")
