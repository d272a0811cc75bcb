"""A checkpoint's tokenizer: text to token ids, and back."""

from __future__ import annotations

import itertools
import json
import re
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path

import tokenizers
from tokenizers.decoders import DecodeStream

from hpu_runner.errors import RequestError
from hpu_runner.models.files.tokenizer_config import has_tokenizer, read_tokenizer_config
from hpu_runner.models.files.tokenizer_file import load_tokenizer, named_tokens

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"  # what a part of a character decodes to
SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"  # how SentencePiece writes a space

# The library takes about 170 bytes for each character that it encodes at once.
_PIECE_CHARACTERS = 2**15
_SEAM_CHARACTERS = 256
_CONTEXT_TOKENS = 16
_BYTES_IN_A_CHARACTER = 4


def check_text(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"the text is not valid Unicode: character {error.start + 1} is a lone surrogate "
            f"(U+{ord(text[error.start]):04X})"
        ) from None


class Tokenizer:
    """The tokenizer of the checkpoint in `folder`. Its files are all read at once."""

    def __init__(self, folder: Path) -> None:
        self.config = read_tokenizer_config(folder)
        self._inner = load_tokenizer(folder, self.config)
        self.named_tokens = named_tokens(self._inner, self.config)
        saved_side = (self._inner.truncation or {}).get("direction", "right")
        self.truncation_side: str = self.config.truncation_side or saved_side
        # Some files carry these settings, which would change a text without a word.
        self._inner.no_padding()
        self._inner.no_truncation()
        added = self._inner.get_added_tokens_decoder()
        self._special = {token: entry.content for token, entry in added.items() if entry.special}

    @classmethod
    def find(cls, folder: Path) -> Tokenizer | None:
        return cls(folder) if has_tokenizer(folder) else None

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The tokens that go before every text, and those that go after it."""
        encoding = self._encode(["a"], add_special_tokens=True)
        own = [at for at, text in enumerate(encoding.sequence_ids) if text is not None]
        return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else (encoding.ids, [])

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        tokens: list[int] = self._encode([text], add_special_tokens).ids
        return tokens

    def encode_long(self, text: str) -> Sequence[int]:
        """The tokens of `encode`, in little memory.

        The text is encoded in overlapping pieces. Two are joined at a seam, a stretch well inside
        both on whose tokens they agree. Where they do not, the first piece grows.
        """
        check_text(text)
        tokens = array("i", self.frame[0])
        start, end, done = 0, _PIECE_CHARACTERS, 0
        piece = self._located(text, start, end)
        while end < len(text):
            seam = range(end - 2 * _SEAM_CHARACTERS, end - _SEAM_CHARACTERS)
            lead_in = range(seam.start - 2 * _SEAM_CHARACTERS, seam.start - _SEAM_CHARACTERS)
            resume = next((at for at, _ in reversed(piece) if at in lead_in), lead_in.start)
            following = self._located(text, resume, resume + _PIECE_CHARACTERS)
            shared = [entry for entry in piece if entry[0] in seam]
            if shared and shared == [entry for entry in following if entry[0] in seam]:
                tokens.extend(token for at, token in piece if done <= at < seam.start)
                start, end, done, piece = resume, resume + _PIECE_CHARACTERS, seam.start, following
            else:
                end += end - start
                piece = self._located(text, start, end)
        tokens.extend(token for at, token in piece if at >= done)
        tokens.extend(self.frame[1])
        return tokens

    def encode_typed(self, texts: list[str], max_len: int | None) -> tuple[list[int], list[int]]:
        """The tokens and segments of a text or a pair. With `max_len`, the longer is cut."""
        if max_len is not None:
            self._inner.enable_truncation(max_len, direction=self.truncation_side)
        try:
            encoding = self._encode(texts, add_special_tokens=True)
        finally:
            self._inner.no_truncation()
        inputs = self.config.model_input_names
        typed = inputs is None or "token_type_ids" in inputs
        return encoding.ids, encoding.type_ids if typed else [0] * len(encoding)

    def encode_bad_words(self, words: Iterable[str]) -> list[tuple[int, ...]]:
        """Each word as it is spelled at the start of a text, after a space and after a mark."""
        encode = partial(self.encode, add_special_tokens=False)
        marks = {mark: encode(mark) for mark in "\n("}
        banned: list[tuple[int, ...]] = []
        for given in words:
            word = given.lstrip().rstrip(" ")  # a space after it would belong to the next token
            bare = encode(word)
            if not bare:
                raise RequestError(f"bad_words: {given[:40]!r} has no tokens")
            spellings = [encode(" " + word)]
            for mark, lead in marks.items():
                tokens = encode(mark + word)
                if tokens[: len(lead)] == lead:
                    spellings.append(tokens[len(lead) :])
            banned.append(tuple(bare))
            banned += [tuple(other) for other in spellings if other and other[-len(bare) :] != bare]
        return list(dict.fromkeys(banned))

    def special_tokens_in(self, texts: Iterable[str]) -> dict[int, str]:
        """The special tokens that `texts` spell out, with their text."""
        found = {match for text in texts for match in self._special_pattern.findall(text) if match}
        if not found:
            return {}
        return {token: text for token, text in self._special.items() if text in found}

    def decode(self, tokens: list[int], *, skip_special_tokens: bool = True) -> str:
        text: str = self._inner.decode(tokens, skip_special_tokens=skip_special_tokens)
        return text

    def spelling(self, token: int) -> str:
        """One token's text in the middle of others: with its leading space, and also if special."""
        before, its_text = self._anchor
        return self.decode([*before, token], skip_special_tokens=False).removeprefix(its_text)

    def decoder_after(self, before: Sequence[int]) -> Callable[[int], str | None]:
        """A function from each next token to the text that it completes, or None.

        The tokens `before` decide whether the first keeps its leading space.
        """
        step = partial(DecodeStream(skip_special_tokens=True).step, self._inner)
        for token in self._context(before):
            step(token)
        return step

    def token_id(self, text: str) -> int | None:
        """The token that is spelled exactly so in the vocabulary."""
        token: int | None = self._inner.token_to_id(text)
        return token

    def piece(self, token: int) -> str | None:
        """How a token is spelled in the vocabulary."""
        piece: str | None = self._inner.id_to_token(token)
        return piece

    @property
    def marker_tokens(self) -> dict[int, str]:
        """The special tokens, and added ones such as `<think>` that mark a part of the text."""
        added = self._inner.get_added_tokens_decoder()
        tags = {t: x.content for t, x in added.items() if re.fullmatch("<.+>", x.content)}
        return tags | self._special

    @property
    def decoder_steps(self) -> list[str]:
        """The kinds of the decoder's steps, as tokenizer.json names them."""
        if self._inner.decoder is None:
            return []
        decoder = json.loads(self._inner.decoder.__getstate__())
        return [step["type"] for step in decoder.get("decoders", [decoder])]

    def drops_space_after(self, before: Sequence[int]) -> bool:
        """Whether a space after these tokens is left out, as SentencePiece's first one is."""
        space = self.token_id(SPACE_MARK)
        return space is not None and not self.decoder_after(before)(space)

    def named_token_id(self, name: str) -> int | None:
        """The id of `bos_token` or one of its kin."""
        return self.token_id(self.named_tokens[name]) if name in self.named_tokens else None

    def has_text(self, token: int) -> bool:
        """Whether a token shows in text. A model's vocabulary is often padded past these."""
        return token not in self._special and self._inner.id_to_token(token) is not None

    @cached_property
    def _anchor(self) -> tuple[list[int], str]:
        tokens = self.encode("a", add_special_tokens=False)
        return tokens, self.decode(tokens, skip_special_tokens=False)

    @cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self._special.values(), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)))

    def _context(self, tokens: Sequence[int]) -> list[int]:
        """The last whole characters of `tokens`. After a broken one, the stream would repeat it."""
        latest = list(itertools.islice(filter(self.has_text, reversed(tokens)), _CONTEXT_TOKENS))
        for skipped in range(len(latest)):
            for count in range(1, _BYTES_IN_A_CHARACTER + 1):
                context = latest[skipped : skipped + count][::-1]
                if INCOMPLETE not in self.decode(context):
                    return context
        return []

    def _located(self, text: str, start: int, end: int) -> list[tuple[int, int]]:
        """The tokens of `text[start:end]`, as (where in `text` it begins, id)."""
        encoding = self._encode([text[start:end]], add_special_tokens=False)
        return list(zip((start + at for at, _ in encoding.offsets), encoding.ids, strict=True))

    def _encode(self, texts: list[str], add_special_tokens: bool) -> tokenizers.Encoding:
        for text in texts:
            check_text(text)
        pair = texts[1] if len(texts) > 1 else None
        try:
            return self._inner.encode(texts[0], pair, add_special_tokens=add_special_tokens)
        except Exception as error:  # such as a character that a vocabulary has no token for
            raise RequestError(f"the tokenizer refused the text: {error}") from None
