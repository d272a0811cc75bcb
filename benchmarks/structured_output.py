"""What a JSON Schema adds to a decode step of 16 sequences.

Rounds of constrained and free requests take turns on one engine. Each step in which all 16 decode
is timed, with the engine's own work.

python -m benchmarks.structured_output [MODEL [ROUNDS]]
"""

import statistics
import sys
import time

from hpu_runner import Engine, SamplingParams

SEQUENCES, NEW_TOKENS = 16, 40
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "role": {"enum": ["captain", "cook", "sailor"]},
        "skills": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["name", "age", "role", "skills"],
    "additionalProperties": False,
}
CREW = {"type": "array", "items": PERSON, "minItems": 9}  # too long to end within a round


def mean_step_ms(engine, seed, **options):
    chat = [{"role": "user", "content": "List the crew of a ship as JSON."}]
    common = SamplingParams(max_tokens=NEW_TOKENS, temperature=0.7, ignore_eos=True, **options)
    params = [common.replace(seed=seed * SEQUENCES + i) for i in range(SEQUENCES)]
    deltas = engine.stream([chat] * SEQUENCES, params)
    times = [time.perf_counter() for delta in deltas if delta.index == 0]
    assert len(times) == NEW_TOKENS
    return 1000 * (times[-1] - times[1]) / (NEW_TOKENS - 2)


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct", rounds=15):
    with Engine.from_pretrained(model, max_num_seqs=SEQUENCES, max_model_len=256) as engine:
        start = time.perf_counter()
        engine.generate(["["], SamplingParams(max_tokens=1, json_schema=CREW))
        print(f"the first constrained request: {time.perf_counter() - start:.2f} s")
        pairs = [
            (mean_step_ms(engine, seed), mean_step_ms(engine, seed, json_schema=CREW))
            for seed in range(int(rounds))
        ]
    free, constrained = map(statistics.median, zip(*pairs, strict=True))
    added = [masked / plain - 1 for plain, masked in pairs]
    print(f"a step: {free:.2f} ms free, {constrained:.2f} ms constrained")
    print(f"added: {statistics.median(added):.1%} (rounds: {min(added):.1%} to {max(added):.1%})")


if __name__ == "__main__":
    main(*sys.argv[1:])
