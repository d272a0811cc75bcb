"""What transformers computes in float32. `make_expected.py` writes these files."""

import functools
import json
from pathlib import Path


@functools.cache
def expected(topic):
    """Cases by model name, for a topic: greedy, pooling, beams, perplexity or positions."""
    return json.loads((Path(__file__).parent / f"{topic}.json").read_text(encoding="utf-8"))
