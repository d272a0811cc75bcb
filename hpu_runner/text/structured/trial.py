"""Compiles a definition once in a `LimitedProcess`, before the engine's own process does.

The compiler recurses, so a long chain of rules overflows the stack, and that ends the process.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLTokenizer

from hpu_runner.text.limited_worker import Answer
from hpu_runner.text.structured.library import make_matcher, make_vocabulary, translate

_STACK_BYTES = 2**20  # less than any thread of the engine has


def answer(definition: tuple[str, str, bool], names: list[str], vocab_size: int) -> Answer:
    """The text is the translated definition. `names` are those of the special tokens."""
    try:
        grammar = translate(*definition)
    except Exception as error:  # the reader of GBNF raises nothing more specific
        return {"error": f"cannot be compiled: {error}"}
    # Whatever else is wrong with it, the engine will hear from its own compilation.
    _thread().submit(make_matcher, _stand_in(tuple(names), vocab_size), grammar).result()
    return {"text": grammar}


@functools.cache
def _thread() -> ThreadPoolExecutor:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # Rust's last words
    threading.stack_size(_STACK_BYTES)
    return ThreadPoolExecutor(1)


@functools.cache
def _stand_in(names: tuple[str, ...], vocab_size: int) -> LLTokenizer:
    """A vocabulary that is quick to make, and has each token that a grammar can refer to."""
    return make_vocabulary([*names, *(bytes([x]) for x in range(256)), *[b""] * vocab_size])
