"""Real English text that every machine has: the language reference that ships with Python."""

from pydoc_data.topics import topics


def paragraphs(count: int) -> list[str]:
    """Prose of uneven length, without the code and the tables."""
    blocks = (block for name in sorted(topics) for block in topics[name].split("\n\n"))
    prose = [" ".join(block.split()) for block in blocks if len(block) > 80 and block[0].isalpha()]
    return list(dict.fromkeys(prose))[:count]
