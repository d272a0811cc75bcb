"""100,000 steps of random traffic on a tiny model: memory must stay flat, and no block get lost.

python -m benchmarks.soak
"""

import random
import tempfile

import psutil

from hpu_runner import Engine, SamplingParams
from tests.support.adapters import ADAPTERS, write_adapters
from tests.support.checkpoints import write_checkpoint
from tests.support.constraints import CONSTRAINTS

STEPS, REPORTS, BLOCKS, BLOCK_SIZE = 100_000, 10, 24, 8


def wave(dice):
    starts = [[dice.randrange(4, 200) for _ in range(40)] for _ in range(3)]
    for _ in range(40):
        prompt = dice.choice(starts)[: dice.randrange(40)] + [dice.randrange(4, 200)] * 3
        options = dice.choice(
            [
                {},
                {"temperature": 1, "top_p": 0.9},
                {"frequency_penalty": 1, "logprobs": 2},
                {"num_beams": 2},
                {"allowed_token_ids": [5, 6]},  # a text that n-grams can draft
                {"temperature": 1, **dice.choice(CONSTRAINTS)},
            ]
        )
        lora = dice.choice([None, None, *ADAPTERS])
        yield prompt, SamplingParams(max_tokens=dice.randint(1, 40), lora=lora, **options)


def main(folder):
    limits = {"num_blocks": BLOCKS, "block_size": BLOCK_SIZE, "max_num_batched_tokens": 24}
    model, dice = write_checkpoint("llama", folder), random.Random(0)
    adapters = write_adapters(model, model)
    limits |= {"lora_modules": adapters, "max_loras": 2}
    limits |= {"backend": "cpu", "max_num_seqs": 6, "enable_overlap": True}
    methods = ({}, {"speculative_method": "ngram"}, {"speculative_model": model})
    engines = [Engine.from_pretrained(model, **limits, **method) for method in methods]

    def total(key):
        return sum(engine.stats()[key] for engine in engines)

    for report in range(1, REPORTS + 1):
        while total("steps") < report * STEPS // REPORTS:
            engine = dice.choice(engines)
            stream = engine.stream(*zip(*wave(dice), strict=True))
            for _ in zip(range(dice.randrange(2000)), stream, strict=False):
                pass
            engine.load_lora(dice.choice([*adapters]), dice.choice([*adapters.values()]))
            stream.close()  # often with requests still running
        counts = (f"{total(key)} {key}" for key in ("steps", "preemptions", "accepted_tokens"))
        print(*counts, f"{psutil.Process().memory_info().rss / 2**20:.1f} MiB", sep=", ")
    # Only with every block free again can a request as large as the cache run.
    for engine in engines:
        (whole,) = engine.generate([[7] * (BLOCKS * BLOCK_SIZE)], SamplingParams(max_tokens=1))
        print("a prompt that fills the whole cache:", whole.error or "ran")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
