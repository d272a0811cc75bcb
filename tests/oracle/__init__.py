"""What transformers computes in float32. The `make_` scripts here write these files."""

import functools
import json
from pathlib import Path


@functools.cache
def expected(topic):
    """Cases by model name, for a topic: greedy, pooling, beams, perplexity, positions, text."""
    return json.loads((Path(__file__).parent / f"{topic}.json").read_text(encoding="utf-8"))
