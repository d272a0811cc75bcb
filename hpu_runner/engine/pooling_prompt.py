"""The prompt that a decoder wants around the texts that it embeds, reranks or classifies."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from hpu_runner.engine.chat_template import ChatTemplate
from hpu_runner.errors import RequestError
from hpu_runner.model_runner.sampling_params import SamplingParams
from hpu_runner.models.files.sentence_files import read_answer_tokens, read_template_switches
from hpu_runner.models.info import ModelInfo
from hpu_runner.text.tokenizer import Tokenizer

_QUERY, _TEXT = "THE_QUERY_GOES_HERE", "THE_TEXT_GOES_HERE"
_PAIR = "query", "document"  # the roles, in sentence-transformers and in vLLM
_TURN = "<|im_start|>"
# What Qwen3-Reranker was trained with. Its first release has these words in no file.
_QWEN3_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_QWEN3_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {}\n<Query>: {}\n<Document>: {}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


@dataclass(frozen=True)
class PoolingPrompt:
    """Words around an instruction and one text, or a query and a text."""

    render: Callable[[str, list[str]], str]
    tokenizer: Tokenizer
    is_assumed: bool = False  # the model's files do not have it

    def encode(self, instruction: str, texts: list[str], max_len: int | None) -> list[int]:
        """With `max_len` the last text loses its end, and the words that follow it stay."""
        encode = partial(self.tokenizer.encode, add_special_tokens=False)
        tokens = encode(self.render(instruction, texts))
        if max_len is None or len(tokens) <= max_len:
            return tokens
        before, _, after = self.render(instruction, [*texts[:-1], _TEXT]).rpartition(_TEXT)
        end = encode(after)
        if (taken := len(encode(before)) + len(end)) >= max_len:
            raise RequestError(
                f"the prompt has {taken} tokens without the text, and max_model_len is {max_len}"
            )
        return tokens[: max_len - len(end)] + end


def text_prompt(folder: Path, info: ModelInfo, template: ChatTemplate) -> PoolingPrompt | None:
    """The chat template, if sentence-transformers' files say that texts go through it."""
    switches = None if info.is_encoder else read_template_switches(folder)
    if switches is None:
        return None
    return PoolingPrompt(partial(_from_template, template, switches), template.tokenizer)


def pair_prompt(folder: Path, info: ModelInfo, template: ChatTemplate) -> PoolingPrompt | None:
    """A template that is meant for a query and a document, or else Qwen3-Reranker's prompt."""
    if info.is_encoder:
        return None
    tokenizer, switches = template.tokenizer, read_template_switches(folder)
    names_roles = all(re.search(f"[\"']{role}[\"']", template.source) for role in _PAIR)
    if template.source and (names_roles or switches is not None or read_answer_tokens(folder)):
        render = partial(_from_template, template, switches or {})
        probe = render("", [_QUERY, _TEXT])
        if _QUERY in probe and _TEXT in probe:  # a template for chats may drop these roles
            return PoolingPrompt(render, tokenizer)
    if info.architecture.startswith("Qwen3") and tokenizer.token_id(_TURN) is not None:
        return PoolingPrompt(_as_qwen3, tokenizer, is_assumed=True)
    return None


def _from_template(
    template: ChatTemplate, switches: dict[str, Any], instruction: str, texts: list[str]
) -> str:
    roles = _PAIR if len(texts) == 2 else ("user",)
    turns = [("system", instruction)] * bool(instruction) + list(zip(roles, texts, strict=True))
    params = SamplingParams(chat_template_kwargs={"add_generation_prompt": False, **switches})
    return template.render([{"role": role, "content": text} for role, text in turns], params)


def _as_qwen3(instruction: str, texts: list[str]) -> str:
    if texts[0].startswith(_TURN):  # the caller has written the prompt out
        return "".join(texts)
    return _QWEN3_PROMPT.format(instruction or _QWEN3_INSTRUCTION, *texts)
