"""SentencePiece's tokenizer.model, as a tokenizer that gives the same ids."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers

from hpu_runner.errors import ModelError
from hpu_runner.models.files.json_file import read_bytes

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # how SentencePiece spells one


def load_sentencepiece(path: Path) -> tokenizers.Tokenizer:
    """The tokenizer of a BPE model, which puts nothing before or after a text."""
    proto = _read(path)
    trainer, spaces = proto.trainer_spec, proto.normalizer_spec
    lacking = {
        "a model other than BPE": trainer.model_type != trainer.BPE,
        "add_dummy_prefix": spaces.add_dummy_prefix,
        "a normalization rule": spaces.precompiled_charsmap or not spaces.escape_whitespaces,
        "remove_extra_whitespaces": spaces.remove_extra_whitespaces,
    }
    if found := [what for what, used in lacking.items() if used]:
        raise ModelError(f"{path}: {found[0]} is not implemented; put a tokenizer.json beside it")

    ids = {piece.piece: at for at, piece in enumerate(proto.pieces)}
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == piece.NORMAL}
    merges = [
        (text[:cut], text[cut:])
        for text in sorted(scores, key=lambda text: -scores[text])
        for cut in range(1, len(text))
        if text[:cut] in scores and text[cut:] in scores
    ]
    unknown = {"unk_token": trainer.unk_piece, "fuse_unk": True}
    tokenizer = tokenizers.Tokenizer(
        models.BPE(ids, merges, byte_fallback=trainer.byte_fallback, **unknown)
    )
    tokenizer.normalizer = normalizers.Replace(" ", SPACE)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps)
    # These are matched whole, and never merged.
    tokenizer.add_tokens([p.piece for p in proto.pieces if p.type == p.USER_DEFINED])
    return tokenizer


def _read(path: Path) -> Any:
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    try:
        proto = ModelProto.FromString(read_bytes(path))
    except DecodeError as error:
        raise ModelError(f"{path} cannot be read as a SentencePiece model: {error}") from None
    if not proto.HasField("normalizer_spec"):  # the file's last part
        raise ModelError(f"{path} is cut short: fetch it again")
    return proto
