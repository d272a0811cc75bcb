"""The files that sentence-transformers saves beside a model: how it reads a text, and pools."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from hpu_runner.errors import ModelError
from hpu_runner.models.files.json_file import inside, read_json, read_object
from hpu_runner.models.info import ModelInfo, Pooling
from hpu_runner.models.model_config import Count, Fields, NotImplementedFlag
from hpu_runner.validation import Float, Int

MODULES = "modules.json"
INPUT_CONFIG = "sentence_bert_config.json"
MODEL_CONFIG = "config_sentence_transformers.json"
_MODES: dict[str, Literal["first", "last", "mean"]] = {
    "cls": "first",
    "cls_token": "first",
    "mean": "mean",
    "mean_tokens": "mean",
    "lasttoken": "last",
}


class _InputConfig(Fields):
    """How sentence-transformers prepares a text for the model."""

    max_seq_length: Annotated[Int, Field(ge=2)] | None = None
    do_lower_case: bool = False
    modality_config: dict[str, Any] = Field(default_factory=dict)
    processing_kwargs: dict[Literal["chat_template"], dict[str, Any]] = Field(default_factory=dict)


class AnswerTokens(Fields):
    """The tokens whose logits make a language model's score: the first's, less the second's."""

    true_token_id: Count
    false_token_id: Count | None = None


class _TokenizerConfig(Fields):
    """Newer releases of sentence-transformers keep `max_seq_length` here."""

    model_max_length: Annotated[Float, Field(ge=2)] = 1e30


class _ModelConfig(Fields):
    """sentence-transformers' prompts, and what it does to the model's result."""

    prompts: dict[str, str | None] = Field(default_factory=dict)
    default_prompt_name: str | None = None
    truncate_dim: NotImplementedFlag = False
    activation_fn: str | None = None

    @property
    def default_prompt(self) -> str:
        return self.prompts.get(self.default_prompt_name or "") or ""

    @model_validator(mode="after")
    def _check_name(self) -> _ModelConfig:
        if self.default_prompt_name and self.default_prompt_name not in self.prompts:
            raise ValueError("default_prompt_name is not one of the prompts")
        return self


def with_text_rules(folder: Path, info: ModelInfo) -> ModelInfo:
    """`info`, with the length, the case and the prefix of the texts that the model was tuned on."""
    given = _InputConfig.read_optional(folder / INPUT_CONFIG)
    tokenizer = _TokenizerConfig.read_optional(folder / "tokenizer_config.json")
    model = _ModelConfig.read_optional(folder / MODEL_CONFIG)
    return replace(
        info,
        uncut_positions=info.max_positions,
        max_positions=min(
            info.max_positions, given.max_seq_length or int(tokenizer.model_max_length)
        ),
        text_prefix=model.default_prompt,
        prompts={name: prompt or "" for name, prompt in model.prompts.items()},
        lower_case=given.do_lower_case,
    )


def read_default_prompt(folder: Path) -> str:
    return _ModelConfig.read_optional(folder / MODEL_CONFIG).default_prompt


def read_template_switches(folder: Path) -> dict[str, Any] | None:
    """The chat template's variables, or None unless the files say that texts go through it."""
    given = _InputConfig.read_optional(folder / INPUT_CONFIG)
    if "message" not in given.modality_config:
        return None
    return given.processing_kwargs.get("chat_template", {})


def read_answer_tokens(folder: Path) -> AnswerTokens | None:
    paths = [folder / file for kind, file in _modules(folder) if kind == "LogitScore"]
    return AnswerTokens.parse(read_object(paths[0]), paths[0]) if paths else None


def has_pooling(folder: Path) -> bool:
    return any(kind == "Pooling" for kind, _ in _modules(folder))


def read_activation(folder: Path) -> str | None:
    """The class that a reranker's files name for its logit to pass through, such as Sigmoid."""
    config = read_object(folder / "config.json")
    section = config.get("sentence_transformers")
    named = (
        _ModelConfig.read_optional(folder / MODEL_CONFIG).activation_fn
        or (section.get("activation_fn") if isinstance(section, dict) else None)
        or config.get("sbert_ce_default_activation_function")
    )
    return str(named).rpartition(".")[2] if named else None


def pooling_files(folder: Path) -> list[str]:
    return [file.as_posix() for kind, file in _modules(folder) if kind in ("Pooling", "LogitScore")]


def read_pooling(folder: Path, *, has_prefix: bool) -> Pooling | None:
    modules = _modules(folder)
    if not modules:
        return None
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
    if has_prefix and not config.get("include_prompt", True):
        raise ModelError(f"{path}: a prompt without include_prompt is not implemented")
    return Pooling(_MODES[mode], normalize="Normalize" in kinds)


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
