"""`Engine.tokenizer`: the part of a checkpoint's tokenizer and chat template that is public."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hpu_runner.engine.chat_template import ChatTemplate
from hpu_runner.engine.intake import token_ids
from hpu_runner.errors import RequestError
from hpu_runner.model_runner.sampling_params import SamplingParams


class ModelTokenizer:
    """Converts between text and token ids as the engine itself does."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template, self._tokenizer = template, template.tokenizer
        self.bos_token_id = self._tokenizer.named_token_id("bos_token")
        self.eos_token_id = self._tokenizer.named_token_id("eos_token")

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        if not isinstance(text, str):
            raise RequestError(f"expected text, got {type(text).__name__}")
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def decode(self, tokens: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        ids = token_ids(tokens)
        if not all(0 <= token < 2**31 for token in ids):
            raise RequestError("a token id is outside the vocabulary")
        return self._tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)

    def render_chat(
        self, messages: Sequence[Mapping[str, Any]], params: SamplingParams | None = None
    ) -> str:
        """The prompt of a chat, with its special tokens spelled out. `params` may have tools."""
        if not isinstance(messages, Sequence) or isinstance(messages, str) or not messages:
            raise RequestError("expected a list of chat messages")
        return self._template.render(messages, params or SamplingParams())
