"""What is measured. The standard library alone: peers import this in their own environments."""

import random
from typing import NamedTuple


class Workload(NamedTuple):
    title: str
    phase: str  # what is timed: the prefill, the decode steps after it, or the whole stream
    batch: int
    prompt_len: int
    new_tokens: int


WORKLOADS = {
    "decode": Workload("decode of one sequence", "decode", 1, 128, 32),
    "prefill": Workload("prefill of 512 tokens", "prefill", 1, 512, 0),
    "batch": Workload("decode of 16 sequences", "decode", 16, 64, 16),
    "long-prefill": Workload("prefill of 4,096 tokens", "prefill", 1, 4096, 0),
    "long-decode": Workload("decode after 4,096 tokens", "decode", 1, 4096, 32),
    "mixed": Workload("a stream of mixed steps", "stream", 8, 256, 48),
}
MAIN_WORKLOADS = ("decode", "prefill", "batch")
QUANTIZATIONS = {16: None, 8: "int8", 4: "int4"}  # ours, by the width of the weights
STREAM_REQUESTS = 24
STREAM_BUDGET = 256  # tokens a step


def random_prompt(length: int) -> list[int]:
    return [random.randrange(100, 30_000) for _ in range(length)]


def stream_of(work: Workload) -> list[tuple[list[int], int]]:
    """(prompt, new tokens) of uneven sizes, so that requests join while others decode."""
    sizes = random.Random(0)
    return [
        (random_prompt(sizes.randint(16, work.prompt_len)), sizes.randint(8, work.new_tokens))
        for _ in range(STREAM_REQUESTS)
    ]
