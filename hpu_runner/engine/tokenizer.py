"""A checkpoint's tokenizer.json."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable
from pathlib import Path

import tokenizers

from hpu_runner.errors import ModelError, RequestError
from hpu_runner.models.files.json_file import read_bytes

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")


def check_text(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"the text is not valid Unicode: character {error.start + 1} is a lone surrogate "
            f"(U+{ord(text[error.start]):04X})"
        ) from None


class Tokenizer:
    def __init__(self, path: Path) -> None:
        data = read_bytes(path)
        try:
            self._inner = tokenizers.Tokenizer.from_buffer(data.removeprefix(codecs.BOM_UTF8))
        except Exception as error:  # the library raises nothing more specific
            raise ModelError(f"{path} cannot be read as a tokenizer: {error}") from None
        # Some files carry these settings, which would change a text without a word.
        self._inner.no_padding()
        self._inner.no_truncation()
        added = self._inner.get_added_tokens_decoder()
        self._special = frozenset(token for token, entry in added.items() if entry.special)

    @classmethod
    def find(cls, folder: Path) -> Tokenizer | None:
        path = folder / "tokenizer.json"
        return cls(path) if path.exists() else None

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        tokens: list[int] = self._encode([text], add_special_tokens).ids
        return tokens

    def encode_typed(self, texts: list[str], max_len: int | None) -> tuple[list[int], list[int]]:
        """The tokens and segments of a text or a pair. With `max_len`, the longer loses its end."""
        if max_len is not None:
            self._inner.enable_truncation(max_len)
        try:
            encoding = self._encode(texts, add_special_tokens=True)
        finally:
            self._inner.no_truncation()
        return encoding.ids, encoding.type_ids

    def encode_bad_words(self, words: Iterable[str]) -> list[tuple[int, ...]]:
        """As in vLLM: each word as it starts a text, and after a space if that is as long."""
        banned = []
        for word in words:
            bare = self.encode(word.lstrip(), add_special_tokens=False)
            if not bare:
                raise RequestError(f"bad_words: {word[:40]!r} has no tokens")
            spaced = self.encode(" " + word.lstrip(), add_special_tokens=False)
            banned.append(tuple(bare))
            if len(spaced) == len(bare) and spaced[0] != bare[0]:
                banned.append(tuple(spaced))
        return banned

    def decode(self, tokens: list[int]) -> str:
        text: str = self._inner.decode(tokens, skip_special_tokens=True)
        return text

    def has_text(self, token: int) -> bool:
        """A model's vocabulary is often padded past its tokenizer's."""
        return token not in self._special and self._inner.id_to_token(token) is not None

    def is_byte(self, token: int) -> bool:
        """A run of these decodes as a whole: one more can turn all of it into other text."""
        return _BYTE_TOKEN.fullmatch(self._inner.id_to_token(token) or "") is not None

    def _encode(self, texts: list[str], add_special_tokens: bool) -> tokenizers.Encoding:
        for text in texts:
            check_text(text)
        pair = texts[1] if len(texts) > 1 else None
        try:
            return self._inner.encode(texts[0], pair, add_special_tokens=add_special_tokens)
        except Exception as error:  # such as a character that a vocabulary has no token for
            raise RequestError(f"the tokenizer refused the text: {error}") from None
