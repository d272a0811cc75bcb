"""What a request's output must obey, as text that is checked for size and not yet compiled."""

from __future__ import annotations

import json
from typing import NamedTuple

from hpu_runner.errors import RequestError
from hpu_runner.model_runner.sampling_params import SamplingParams
from hpu_runner.text.tokenizer import check_text

MAX_CHARACTERS = 2**20


class Definition(NamedTuple):
    """A schema, pattern, list of choices or grammar. Equal ones share one compilation."""

    kind: str  # the option's name
    text: str  # its value; as JSON, unless that is text
    after_space: bool  # the tokens start with a space, which the tokenizer leaves out of the text

    @classmethod
    def of(cls, params: SamplingParams, kind: str, *, after_space: bool) -> Definition:
        text = getattr(params, kind)
        if not isinstance(text, str):
            try:
                text = json.dumps(text, ensure_ascii=False, allow_nan=False)
            except (TypeError, ValueError, RecursionError) as error:
                raise RequestError(f"{kind} should hold only what JSON can: {error}") from None
        if len(text) > MAX_CHARACTERS:
            raise RequestError(
                f"{kind} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}"
            )
        check_text(text)
        return cls(kind, text, after_space)
