"""OpenAI's batch lines for embeddings, which `embed` answers."""

from __future__ import annotations

import base64
import math
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from hpu_runner.cli.jsonl import Line
from hpu_runner.cli.openai_batch.requests import EMBEDDINGS, body_of
from hpu_runner.cli.openai_batch.responses import envelope, failure
from hpu_runner.errors import RequestError
from hpu_runner.validation import unknown_key

if TYPE_CHECKING:
    from hpu_runner.engine.values import Outcome

_KEYS = ("input", "encoding_format", "dimensions", "model", "user")
_MAX_TEXTS = 2048  # as OpenAI has it


def texts_of(line: Line) -> list[str]:
    body = body_of(line.fields, [EMBEDDINGS])
    if unknown := [key for key in body if key not in _KEYS]:
        raise RequestError(f"body: {unknown_key(unknown[0], _KEYS)}")
    if body.get("encoding_format", "float") not in ("float", "base64"):
        raise RequestError("encoding_format should be float or base64")
    given = body.get("input")
    texts: list[Any] = given if isinstance(given, list) else [given]
    if not 0 < len(texts) <= _MAX_TEXTS or not all(isinstance(text, str) for text in texts):
        raise RequestError(f"input should be a text, or a list of 1 to {_MAX_TEXTS:,} texts")
    return texts


def response(line: Line, outcomes: Sequence[Outcome], model: str) -> dict[str, Any]:
    """OpenAI's vectors have unit length, and its users count on that."""
    if line.error:
        return failure(line, line.error)
    body, vectors = line.fields["body"], [outcome.values for outcome in outcomes]
    size, tokens = len(vectors[0]), sum(outcome.prompt_tokens for outcome in outcomes)
    if body.get("dimensions") not in (None, size):
        line.error = f"dimensions can only be this model's, {size}"
        return failure(line, line.error)
    data = []
    for index, vector in enumerate(vectors):
        length = math.hypot(*vector) or 1
        embedding: Any = [x / length for x in vector]
        if body.get("encoding_format") == "base64":
            embedding = base64.b64encode(struct.pack(f"<{size}f", *embedding)).decode()
        data.append({"object": "embedding", "index": index, "embedding": embedding})
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return envelope(line, {"object": "list", "data": data, "model": model, "usage": usage})
