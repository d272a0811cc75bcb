"""llguidance, as it is set up here. Nothing imports this file before a request needs it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, NoReturn

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

_SPECIAL_MARK = b"\xff"  # no UTF-8 has it
# With free whitespace, a model that is at a loss writes it until `max_tokens`.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class _Spellings(TokenizerWrapper):
    """A vocabulary that cannot encode. Only forcing would, and `translate` turns that off."""

    def __init__(self, tokens: Sequence[bytes]) -> None:
        self.tokens = [*tokens, _SPECIAL_MARK + b"<complete>"]
        self.eos_token_id, self.bos_token_id, self.special_token_ids = len(tokens), None, []
        self.is_tokenizer_wrapper = True

    def __call__(self, s: str) -> NoReturn:
        raise NotImplementedError


def make_vocabulary(spellings: Sequence[bytes | str]) -> LLTokenizer:
    """From each token's bytes, or its name if a grammar can only ask for it by that.

    Its end token is an extra one after these, since each request has its own.
    """
    tokens = [_SPECIAL_MARK + x.encode() if isinstance(x, str) else x for x in spellings]
    return LLTokenizer(_Spellings(tokens))


def translate(kind: str, text: str, after_space: bool) -> str:
    """A definition in the library's own format."""
    # Forcing would allow one spelling of a fixed text, and encode all the rest of it in each step.
    start = '%llguidance {"no_forcing": true}\nstart: ' + '" " ' * after_space + "@given"
    return json.dumps(
        {"grammars": [{"lark_grammar": start}, _part(kind, text) | {"name": "given"}]}
    )


def _part(kind: str, text: str) -> dict[str, Any]:
    if kind == "json_schema":
        grammar = LLMatcher.grammar_from_json_schema(text, defaults=_JSON_STYLE)
        return dict(json.loads(grammar)["grammars"][0])
    if kind == "regex":
        return {"lark_grammar": f"start: /{regex_to_lark(text, use_ascii='d')}/"}
    if kind == "choice":  # as one terminal, which costs a step the same however many there are
        choices = " | ".join(map(json.dumps, json.loads(text)))
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {choices}"}
    return {"lark_grammar": any_to_lark(text)}


def make_matcher(vocabulary: LLTokenizer, grammar: str) -> LLMatcher:
    """A matcher at the start of the output. It never raises: see its `get_error`."""
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()  # the first builds much of the lexer, which copies then have
    return matcher
