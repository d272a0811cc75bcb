"""A request's tokens and log-probabilities do not depend on its batch, to the bit."""

import random

import pytest

from hpu_runner import SamplingParams
from tests.support.adapters import ADAPTERS, write_adapters
from tests.support.byte_tokenizer import VOCAB_SIZE
from tests.support.constraints import CONSTRAINTS

SCHEDULES = 25
MAX_LEN = 72


def random_request(rng, stems, causal):
    prompt = rng.choice(stems)[: rng.randint(1, 36)]
    prompt += rng.choices(range(VOCAB_SIZE), k=rng.choice([0, 0, 1, 5]))
    options = {"max_tokens": rng.randint(1, 24), "logprobs": rng.choice([0, 3])}
    if causal and rng.random() < 0.5:
        options["lora"] = rng.choice(list(ADAPTERS))
    if rng.random() < 0.15:
        return prompt, SamplingParams(**options | {"num_beams": 2, "max_tokens": rng.randint(1, 8)})
    if rng.random() < 0.5:
        options |= {"temperature": 0.9, "seed": rng.randrange(100), "top_p": rng.choice([0.9, 1])}
    if rng.random() < 0.4:  # a text that repeats itself, which n-grams can draft
        options["allowed_token_ids"] = rng.sample(range(VOCAB_SIZE), rng.choice([1, 2, 3]))
    elif rng.random() < 0.4:
        options |= rng.choice(CONSTRAINTS)
    extras = [
        {},
        {"repetition_penalty": 1.3, "frequency_penalty": 0.4},
        {"stop": list("aeiou01234"), "min_tokens": 1},
        {"stop_token_ids": rng.sample(range(VOCAB_SIZE), 20)},
        {"prompt_logprobs": 1} if causal else {},
    ]
    return prompt, SamplingParams(**options, **rng.choice(extras))


def random_settings(rng, causal, drafters, block_sizes):
    block_size = rng.choice(block_sizes)
    room = rng.choice([MAX_LEN, MAX_LEN, 4 * MAX_LEN]) * (1 if causal else 2)
    speculation = rng.choice([{}, {"speculative_method": "ngram"}, *drafters]) if causal else {}
    if speculation:
        speculation = speculation | {"num_speculative_tokens": rng.choice([None, 1, 3])}
    return speculation | {
        "block_size": block_size,
        "num_blocks": -(-room // block_size),
        "max_num_batched_tokens": rng.choice([1, 2, 7, 16, 200] if causal else [42, 50, 200]),
        "max_num_seqs": rng.choice([2, 3, 16]),
        "enable_prefix_caching": rng.random() < 0.7,
        "enable_overlap": rng.random() < 0.5,
        "threads": rng.choice([1, 1, 2, 3]),
        "max_loras": rng.choice([1, 2, 3]) if causal else None,
    }


@pytest.mark.parametrize(
    ("name", "dtype", "cache"),
    [
        ("llama", "float32", "auto"),
        ("qwen3", "bfloat16", "auto"),
        ("t5", "float32", "auto"),
        ("llama", "bfloat16", "int8"),
    ],
)
def test_any_schedule_gives_the_same_bits_as_running_alone(
    engine_for, checkpoint, tmp_path, name, dtype, cache
):
    rng, causal = random.Random(name), name != "t5"
    stems = [rng.choices(range(VOCAB_SIZE), k=36) for _ in range(3)]
    requests = [random_request(rng, stems, causal) for _ in range(40)]
    adapters = write_adapters(checkpoint(name), tmp_path) if causal else {}
    model = {"dtype": dtype, "max_model_len": MAX_LEN, "lora_modules": adapters}
    model["kv_cache_dtype"] = cache
    block_sizes = [16] if cache == "int8" else [1, 3, 8, 16]
    alone = engine_for(name, **model, enable_prefix_caching=False)
    expected = [alone.generate([prompt], params)[0] for prompt, params in requests]
    assert {result.error or result.finish_reason for result in expected} == {"stop", "length"}

    # The model itself guesses well, and another one badly.
    drafters = [{"speculative_model": checkpoint(draft)} for draft in (name, "llama3")]
    events = [
        "preemptions",
        "mixed_steps",
        *["prefix_cache_hit_tokens", "accepted_tokens"] * causal,
    ]
    seen, wanted = set(), {(event, overlap) for event in events for overlap in (False, True)}
    for count in range(4 * SCHEDULES):
        if count >= SCHEDULES and seen >= wanted:
            break
        settings = random_settings(rng, causal, drafters, block_sizes)
        engine = engine_for(name, **model, **settings)
        engine._intake._compiler = alone._intake._compiler  # or each would start processes
        chosen = rng.choices(range(len(requests)), k=10)
        results = engine.generate(*zip(*(requests[i] for i in chosen), strict=True))
        assert results == [expected[i] for i in chosen], settings
        seen |= {
            (key, settings["enable_overlap"]) for key, total in engine.stats().items() if total
        }

    assert seen >= wanted
