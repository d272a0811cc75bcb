"""The bytes that each token adds to a text."""

from __future__ import annotations

import re
from collections.abc import Callable

from hpu_runner.errors import RequestError
from hpu_runner.text.tokenizer import SPACE_MARK, Tokenizer

_RAW_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def token_spellings(tokenizer: Tokenizer, vocab_size: int) -> list[bytes | str]:
    """By token id. A special token has its name instead, and the vocabulary's padding no bytes."""
    spell = speller_of(tokenizer)
    if spell is None:
        raise RequestError(
            "structured output needs a byte-level or SentencePiece tokenizer, and this one "
            f"decodes with {' and '.join(tokenizer.decoder_steps) or 'nothing'}"
        )
    markers = tokenizer.marker_tokens
    return [
        markers.get(token) or spell(tokenizer.piece(token) or "") for token in range(vocab_size)
    ]


def speller_of(tokenizer: Tokenizer) -> Callable[[str], bytes] | None:
    """From a piece of the vocabulary to its bytes. None if they depend on its neighbours."""
    known = {"ByteLevel": _byte_level, "ByteFallback": _with_raw_bytes, "Metaspace": _with_spaces}
    return next((known[step] for step in known if step in tokenizer.decoder_steps), None)


def _byte_of_symbol() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the others from U+0100 on."""
    hidden = [*range(33), *range(127, 161), 173]
    return {chr(256 + hidden.index(x) if x in hidden else x): x for x in range(256)}


_BYTE_OF_SYMBOL = _byte_of_symbol()


def _byte_level(piece: str) -> bytes:
    try:
        return bytes(map(_BYTE_OF_SYMBOL.__getitem__, piece))
    except KeyError:  # an added token, which is written as it is
        return piece.encode()


def _with_raw_bytes(piece: str) -> bytes:
    raw = _RAW_BYTE.fullmatch(piece)
    return bytes.fromhex(raw[1]) if raw else _with_spaces(piece)


def _with_spaces(piece: str) -> bytes:
    return piece.replace(SPACE_MARK, " ").encode()
