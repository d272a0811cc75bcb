"""The prompts of benchmarks.speculation. The drafters' constants were chosen on `TUNING` alone."""

import colorsys
import fnmatch
import inspect
import shlex
import textwrap

from benchmarks.text import paragraphs

_PROSE = [text for text in paragraphs(400) if 450 < len(text) < 700]


def _edit(function, change):
    source = textwrap.dedent(inspect.getsource(function))
    return f"```python\n{source}```\n{change} Give the whole function, and change nothing else."


def _misspelt(text):
    text = text.replace(" the ", " teh ", 2).replace(" is ", " si ", 1)
    return f"Correct the spelling mistakes in this text, and change nothing else.\n\n{text}"


def _quote(first, second):
    return f"Passage A: {first}\n\nPassage B: {second}\n\nQuote passage A word for word."


TUNING = {
    "editing": [
        _edit(colorsys.rgb_to_hsv, "Rename maxc to largest."),
        _edit(colorsys.hls_to_rgb, "Rename m2 to upper."),
        _misspelt(_PROSE[0]),
        _misspelt(_PROSE[1]),
        _quote(_PROSE[2], _PROSE[3]),
    ],
    "chat": [
        "Why is the sky blue?",
        "Plan a weekend in Lisbon for two people who like food.",
        "Write a short story about a lighthouse keeper.",
        "What are the pros and cons of working from home?",
        "Explain inflation to a twelve-year-old.",
        "Write an email that asks my landlord to repair the heating.",
    ],
    "code": [
        "Write a Python function that merges two sorted lists.",
        "Write a JavaScript function that debounces another function.",
        "Write an SQL query for the five customers with the most orders, and explain it.",
        "Write a Python class for a bank account with deposits and withdrawals.",
        "Write a C function that reverses a linked list.",
    ],
}
HELD_OUT = {
    "editing": [
        _edit(fnmatch.filter, "Rename result to matching."),
        _misspelt(_PROSE[10]),
        _quote(_PROSE[11], _PROSE[12]),
        _edit(shlex.quote, "Rename the argument s to text."),
    ],
    "chat": [
        "How do vaccines work?",
        "Give me some advice for my first job interview.",
        "Tell me about the history of the bicycle.",
    ],
    "code": [
        "Write a Python function that counts the words in a file and prints the ten commonest.",
        "Write a Java class for a stack of integers.",
    ],
}
_TOPICS = (
    *("chess", "volcanoes", "jazz", "sleep", "the Moon", "bread", "bees", "taxes"),
    *("Rome", "running", "glaciers", "poetry", "bridges", "coffee", "whales", "maps"),
)
BATCH = [f"What should everyone know about {topic}?" for topic in _TOPICS]
