"""What transformers computes in float32. The `make_` scripts here write these files."""

import functools
import json
from pathlib import Path

# What make_pooling runs. The long text passes the reach of MPNet's bias.
QUERY = "Who sat?"
TEXTS = ["The cat sat on the mat.", "A dull, Überlong film.  " * 5 + "Never again!", "x"]
REAL_POOLING_MODELS = {"distilbert/distilbert-base-uncased-finetuned-sst-2-english": "classify"}


@functools.cache
def expected(topic):
    """Cases by model name, for a topic, which is the name of a JSON file here."""
    return json.loads((Path(__file__).parent / f"{topic}.json").read_text(encoding="utf-8"))
