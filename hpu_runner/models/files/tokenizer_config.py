"""The settings that transformers keeps beside tokenizer.json, merged as it merges them."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from hpu_runner.errors import ModelError
from hpu_runner.models.files.json_file import read_object, read_text, read_with_nulls
from hpu_runner.models.model_config import Count, Fields

TOKENIZER = "tokenizer.json"
SENTENCEPIECE = "tokenizer.model"
WORD_LIST = "vocab.txt"
TOKENIZER_CONFIG = "tokenizer_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
_ADDED_TOKENS = "added_tokens.json"
_TEMPLATES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
TOKENIZER_FILES = (
    TOKENIZER,
    TOKENIZER_CONFIG,
    _SPECIAL_TOKENS,
    _ADDED_TOKENS,
    *_TEMPLATES.values(),
)

# A family is transformers' tokenizer class, less its suffix. "" takes tokenizer.json as it is.
_GENERIC_CLASSES = ("PreTrained", "TokenizersBackend", "PythonBackend")
_USUAL_FAMILY = {
    "bert": "Bert",
    "distilbert": "Bert",
    "mpnet": "MPNet",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
    "gpt2": "GPT2",
    "qwen3": "Qwen2",
    "qwen3_moe": "Qwen2",
    "t5": "T5",
}
_FORCED_FAMILY = {"qwen2": "Qwen2", "ernie4_5": "", "ernie4_5_moe": "", "phi3": ""}
_USUAL_TOKENS = {
    "Bert": {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")},
    "Ernie4_5": {
        **{f"{name}_token": f"<{name}>" for name in ("unk", "sep", "pad", "cls")},
        **{"bos_token": "<s>", "eos_token": "</s>", "mask_token": "<mask:0>"},
    },
    "GPT2": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "Llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Qwen2": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "T5": {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"},
}
# Those that the vocabulary lacks get their ids in this order.
_STANDARD_NAMES = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


class AddedToken(Fields):
    """A token that is cut out of a text whole, before the rest is split."""

    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None  # unset, it is the opposite of `special`
    special: bool = False


def _as_special(value: object) -> object:
    if isinstance(value, str):
        return {"content": value, "special": True}
    return value | {"special": True} if isinstance(value, dict) else value


SpecialToken = Annotated[AddedToken, BeforeValidator(_as_special)]


class TokenizerConfig(Fields):
    """Every key that changes a text's tokens.

    `add_bos_token` and `add_eos_token` are not among them: beside a tokenizer.json, transformers
    drops both.
    """

    family: str = ""
    added_tokens_decoder: dict[Count, AddedToken] = Field(default_factory=dict)
    older_added_tokens: dict[Count, AddedToken] = Field(default_factory=dict)  # added_tokens.json
    named_tokens: dict[str, SpecialToken] = Field(default_factory=dict)  # `eos_token` and its kin
    unnamed_tokens: tuple[SpecialToken, ...] = ()
    null_tokens: frozenset[str] = frozenset()  # names that are switched off
    split_special_tokens: bool = False
    sanitize_control_tokens: bool = False
    truncation_side: Literal["left", "right"] | None = None
    model_input_names: tuple[str, ...] | None = None
    add_prefix_space: bool | None = None
    legacy: bool = False
    do_lower_case: bool = True
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool = True
    extra_ids: Count = 100
    chat_template: Any = None  # a bad one refuses chats, and no other prompt

    @property
    def usual_tokens(self) -> dict[str, str]:
        """The family's own text for each name that the files say nothing of."""
        said = {*self.named_tokens, *self.null_tokens}
        usual = _USUAL_TOKENS.get(self.family, {})
        return {name: text for name, text in usual.items() if name not in said}


def reads_sentencepiece(folder: Path) -> bool:
    """Whether the model is an ERNIE without tokenizer.json, as those in Paddle's layout are."""
    is_ernie = _model_config(folder).get("model_type") in ("ernie4_5", "ernie4_5_moe")
    return is_ernie and not (folder / TOKENIZER).exists()


def reads_word_list(folder: Path) -> bool:
    """Whether the model has BERT's tokenizer without tokenizer.json, as older ones do."""
    if (folder / TOKENIZER).exists():
        return False
    with suppress(ModelError):  # without a tokenizer its settings are not needed
        return read_tokenizer_config(folder).family == "Bert"
    return False


def has_tokenizer(folder: Path) -> bool:
    if (folder / TOKENIZER).exists() or ((folder / WORD_LIST).exists() and reads_word_list(folder)):
        return True
    return (folder / SENTENCEPIECE).exists() and reads_sentencepiece(folder)


def read_tokenizer_config(folder: Path) -> TokenizerConfig:
    values = _read_with_nulls(folder / TOKENIZER_CONFIG)
    extras = [values.get("extra_special_tokens") or values.get("additional_special_tokens")]
    if values.get("added_tokens_decoder") is None:  # the older form, in three files
        older = _read_with_nulls(folder / _SPECIAL_TOKENS)
        extras = [extras[0] or older.get("additional_special_tokens")]
        extras.append(older.get("extra_special_tokens"))
        values |= older

    named = {
        name: values[name]
        for name in (*_STANDARD_NAMES, *values)
        if name.endswith("_token") and isinstance(values.get(name), str | dict)
    }
    named |= {name: t for extra in extras if isinstance(extra, dict) for name, t in extra.items()}
    merged = values | {
        "family": _family(folder, values.get("tokenizer_class")),
        "named_tokens": named,
        "unnamed_tokens": [t for extra in extras if isinstance(extra, list) for t in extra],
        "null_tokens": [name for name in _STANDARD_NAMES if values.get(name, "") is None],
    }
    config = TokenizerConfig.parse(merged, folder / TOKENIZER_CONFIG)
    if values.get("added_tokens_decoder") is None and (folder / _ADDED_TOKENS).exists():
        return _with_added_tokens_file(config, folder / _ADDED_TOKENS)
    return config


def read_chat_templates(folder: Path, config: TokenizerConfig) -> dict[str, str]:
    """Each template's source by its name. Files of their own beat tokenizer_config.json."""
    paths = {name: folder / file for name, file in _TEMPLATES.items()}
    if in_files := {name: read_text(path) for name, path in paths.items() if path.exists()}:
        return in_files
    given = config.chat_template
    try:
        if isinstance(given, list):
            return {entry["name"]: entry["template"] for entry in given}
    except (KeyError, TypeError):
        raise ModelError("each entry of chat_template should have a name and a template") from None
    return given if isinstance(given, dict) else {"default": given} if given else {}


def _model_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    return read_object(path) if path.exists() else {}


def _family(folder: Path, declared: object) -> str:
    if reads_sentencepiece(folder):
        return "Ernie4_5"
    model = _model_config(folder)
    model_type = str(model.get("model_type"))
    if model_type in _FORCED_FAMILY:
        return _FORCED_FAMILY[model_type]
    name = declared or model.get("tokenizer_class") or _USUAL_FAMILY.get(model_type, "")
    family = str(name).removesuffix("Fast").removesuffix("Tokenizer")
    return "" if family in _GENERIC_CLASSES else family.replace("DistilBert", "Bert")


def _with_added_tokens_file(config: TokenizerConfig, path: Path) -> TokenizerConfig:
    special = {token.content for token in (*config.named_tokens.values(), *config.unnamed_tokens)}
    tokens = {
        str(token): {"content": text, "special": text in special}
        for text, token in read_object(path).items()
    }
    listed = TokenizerConfig.parse({"added_tokens_decoder": tokens}, path).added_tokens_decoder
    return config.replace(older_added_tokens=listed)


def _read_with_nulls(path: Path) -> dict[str, Any]:
    return read_with_nulls(path) if path.exists() else {}
