"""tokenizer.json, with the settings beside it laid over it as transformers lays them."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from hpu_runner.errors import ModelError
from hpu_runner.models.files.json_file import read_text
from hpu_runner.models.files.sentencepiece_file import SPACE, load_sentencepiece
from hpu_runner.models.files.tokenizer_config import (
    SENTENCEPIECE,
    TOKENIZER,
    TOKENIZER_CONFIG,
    WORD_LIST,
    AddedToken,
    TokenizerConfig,
    read_tokenizer_config,
    reads_sentencepiece,
    reads_word_list,
)


def load_tokenizer(folder: Path, config: TokenizerConfig) -> tokenizers.Tokenizer:
    if reads_sentencepiece(folder):
        tokenizer = load_sentencepiece(folder / SENTENCEPIECE)
    else:
        listed = (folder / WORD_LIST).exists() and reads_word_list(folder)
        tokenizer = _read_words(folder / WORD_LIST, config) if listed else _read(folder / TOKENIZER)
        if config.family:
            _apply_family(tokenizer, config, folder / TOKENIZER_CONFIG)
    _add_tokens(tokenizer, config)
    if config.family:
        _frame_texts(tokenizer, config)
    tokenizer.encode_special_tokens = config.split_special_tokens
    return tokenizer


def named_tokens(tokenizer: tokenizers.Tokenizer, config: TokenizerConfig) -> dict[str, str]:
    """The text of `bos_token` and its kin."""
    usual = config.usual_tokens.items()
    known = {name: text for name, text in usual if tokenizer.token_to_id(text) is not None}
    return known | {name: token.content for name, token in config.named_tokens.items()}


def find_end_token(folder: Path) -> int | None:
    """The id of the `eos_token` that the tokenizer's settings name."""
    try:
        config = read_tokenizer_config(folder)
        end = config.named_tokens.get("eos_token")
        if end is None:
            return None
        for token, added in config.added_tokens_decoder.items():
            if added.content == end.content:
                return token  # which spares reading the vocabulary
        found: int | None = load_tokenizer(folder, config).token_to_id(end.content)
    except ModelError:
        return None  # a runner needs no tokenizer, and an engine reports a broken one itself
    return found


def find_vocabulary(folder: Path) -> dict[str, int]:
    """Each token's id. It is empty if the folder has no tokenizer that can be read."""
    try:
        vocabulary: dict[str, int] = load_tokenizer(
            folder, read_tokenizer_config(folder)
        ).get_vocab()
    except ModelError:
        return {}
    return vocabulary


def _read(path: Path) -> tokenizers.Tokenizer:
    text = read_text(path)
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing more specific
        raise ModelError(f"{path} cannot be read as a tokenizer: {error}") from None


def _read_words(path: Path, config: TokenizerConfig) -> tokenizers.Tokenizer:
    """WordPiece, from a file with one token on each line."""
    words = read_text(path).replace("\r\n", "\n").removesuffix("\n").split("\n")
    named = config.named_tokens.get("unk_token")
    unknown = named.content if named else "[UNK]"
    if unknown not in words:
        raise ModelError(f"{path} lacks the token for unknown words, {unknown[:40]!r}")
    vocabulary = {word: at for at, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token=unknown))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def _apply_family(tokenizer: tokenizers.Tokenizer, config: TokenizerConfig, where: Path) -> None:
    """Apply the keys that transformers' class for this family reads."""
    model = tokenizer.model
    if isinstance(model, models.WordPiece):
        tokenizer.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=config.tokenize_chinese_chars,
            strip_accents=config.strip_accents,
            lowercase=config.do_lower_case,
        )
    elif byte_level := _byte_level_step(tokenizer):
        if config.family != "Llama":  # transformers takes that class for a mistake
            byte_level.add_prefix_space = bool(config.add_prefix_space)
    elif config.family == "Llama" and isinstance(model, models.BPE):
        _apply_llama(tokenizer, config)
    elif config.family == "T5" and isinstance(model, models.Unigram):
        steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(SPACE)]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    elif config.family == "XLMRoberta" and isinstance(model, models.Unigram):
        scheme = "never" if config.add_prefix_space is False else "always"
        steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(SPACE, scheme)]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    elif config.add_prefix_space is not None:
        spelled = "".join(tokenizer.encode("a", add_special_tokens=False).tokens)
        if spelled.startswith(SPACE) != config.add_prefix_space:
            raise ModelError(
                f"{where}: add_prefix_space is {json.dumps(config.add_prefix_space)}, unlike in "
                f"{TOKENIZER}, and is not implemented for a {config.family}Tokenizer"
            )


def _byte_level_step(tokenizer: tokenizers.Tokenizer) -> pre_tokenizers.ByteLevel | None:
    whole = tokenizer.pre_tokenizer
    steps: Any = whole if isinstance(whole, pre_tokenizers.Sequence) else [whole]
    return next((step for step in steps if isinstance(step, pre_tokenizers.ByteLevel)), None)


def _apply_llama(tokenizer: tokenizers.Tokenizer, config: TokenizerConfig) -> None:
    """`legacy` puts a space after each special token too, and not only before the text."""
    prefixed = config.add_prefix_space is not False
    scheme = ("always" if config.legacy else "first") if prefixed else "never"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=False)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    strip = [decoders.Strip(" ", left=1)] if prefixed else []
    tokenizer.decoder = decoders.Sequence([*steps, *strip])


def _add_tokens(tokenizer: tokenizers.Tokenizer, config: TokenizerConfig) -> None:
    """A token that the vocabulary lacks takes the next free id."""
    in_file = tokenizer.get_added_tokens_decoder()
    listed = {at: _converted(token) for at, token in config.older_added_tokens.items()} | in_file
    listed |= {at: _converted(token) for at, token in config.added_tokens_decoder.items()}
    tokens = {listed[at].content: listed[at] for at in sorted(listed)}

    unlisted = [*config.named_tokens.values(), *config.unnamed_tokens]
    usual = list(config.usual_tokens.values())
    if config.family == "T5":
        usual += [f"<extra_id_{number}>" for number in range(min(config.extra_ids, 2**16))]
    if config.family == "Ernie4_5" and not config.unnamed_tokens:
        usual += ["<mask:1>", "<mask:7>"]
    known = (text for text in usual if tokenizer.token_to_id(text) is not None)
    unlisted += [AddedToken(content=text, special=True) for text in known]
    for token in unlisted:
        tokens.setdefault(token.content, _converted(token))
    if config.family:
        for text in named_tokens(tokenizer, config).values():
            tokens[text].special = True
    tokenizer.add_tokens(list(tokens.values()))


def _converted(token: AddedToken) -> tokenizers.AddedToken:
    normalized = not token.special if token.normalized is None else token.normalized
    return tokenizers.AddedToken(**token.model_dump(exclude={"normalized"}), normalized=normalized)


def _frame_texts(tokenizer: tokenizers.Tokenizer, config: TokenizerConfig) -> None:
    """BERT's and T5's classes put their own tokens around a text, whatever the file says."""
    if config.family == "Bert" and isinstance(tokenizer.model, models.WordPiece):
        single, pair = "cls_token $A sep_token", "cls_token $A sep_token $B:1 sep_token:1"
    elif config.family == "T5" and isinstance(tokenizer.model, models.Unigram):
        single, pair = "$A eos_token", "$A eos_token $B eos_token"
    else:
        return
    texts, names = named_tokens(tokenizer, config), set(single.split()) - {"$A"}
    if names <= texts.keys():
        special = [(name, tokenizer.token_to_id(texts[name])) for name in names]
        tokenizer.post_processor = processors.TemplateProcessing(single, pair, special)
