"""Speculation on the simulated card: right tokens, nothing compiled, and one wait a step."""

import random

import pytest

from hpu_runner import SamplingParams
from tests.hpu.test_traffic import STEPS, random_request, tokens
from tests.support.adapters import write_adapter
from tests.support.constraints import CONSTRAINTS
from tests.support.driving import prompt_of
from tests.support.on_card import (
    NEAR_TIE,
    assert_compiled_nothing,
    assert_greedy_as_reference,
    card_engine,
    disagreements,
    reference_engine,
)

GREEDY = SamplingParams(max_tokens=14, ignore_eos=True, logprobs=0)
# Four decode rows: long drafts, or those of several requests, have to run in the prefill part.
LIMITS = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "max_model_len": 64}
PROMPTS = [prompt_of(35), prompt_of(4, 1) * 5, prompt_of(3, 2)]


def counted(engine, prompts, params):
    """The results, and how many steps, waits, drafts and accepted drafts they took."""

    def counts():
        stats = engine.stats()
        keys = ("steps", "host_syncs", "draft_tokens", "accepted_tokens")
        return [(stats | stats["device"])[key] for key in keys]

    before, results = counts(), engine.generate(prompts, params)
    return results, *(after - earlier for after, earlier in zip(counts(), before, strict=True))


def test_a_draft_model_feeds_the_model_on_the_card(checkpoint):
    folder = checkpoint("llama")
    engine = card_engine(folder, speculative_model=folder, **LIMITS)
    reference = reference_engine(folder)
    for prompts in (PROMPTS[:1], PROMPTS):
        results, steps, waits, drafted, accepted = counted(engine, prompts, GREEDY)
        assert_greedy_as_reference(reference, prompts, results)
        assert waits <= steps and accepted > 0.8 * drafted > 5

    seeded = GREEDY.replace(temperature=0.7, top_p=0.9, seed=1)
    _, steps, waits, drafted, accepted = counted(engine, PROMPTS[1:], seeded)
    assert waits <= steps and accepted > 0.6 * drafted > 5
    # The host works penalties out, and so has to wait for the drafts.
    _, steps, waits, *_ = counted(engine, PROMPTS[2:], GREEDY.replace(presence_penalty=0.1))
    assert steps < waits < 2 * steps
    assert_compiled_nothing(engine)


@pytest.mark.parametrize("draft", [None, "llama3"])
def test_random_traffic_with_drafts_grammars_and_adapters(checkpoint, tmp_path, draft):
    rng, folder = random.Random(draft or "ngram"), checkpoint("llama")
    loras = {"lora_modules": {"plain": write_adapter("plain", folder, tmp_path)}}
    method = {"speculative_model": checkpoint(draft)} if draft else {"speculative_method": "ngram"}
    engine = card_engine(folder, num_blocks=16, enable_overlap=True, **loras | method)
    stems = [tokens(rng, 5) * 12 for _ in range(3)]
    prompts, params = [], []
    for _ in range(STEPS // 10):
        prompt, own = random_request(rng, stems)
        if own.num_beams == 1 and rng.random() < 0.2:
            own = SamplingParams(max_tokens=12, temperature=1, seed=0, **rng.choice(CONSTRAINTS))
        elif own.num_beams == 1 and rng.random() < 0.3:  # a text that n-grams can draft
            own = SamplingParams(max_tokens=12, allowed_token_ids=tokens(rng, 2), logprobs=0)
        prompts.append(prompt)
        params.append(own.replace(lora=rng.choice([None, "plain"])))

    results, _, _, drafted, accepted = counted(engine, prompts, params)
    assert [result.error for result in results] == [None] * len(results)
    scored = [
        (p, r, own.lora) for p, r, own in zip(prompts, results, params, strict=True) if r.logprobs
    ]
    errors, _ = disagreements(reference_engine(folder, **loras), *zip(*scored, strict=True))
    assert errors.max() < NEAR_TIE and drafted > accepted + 10 and (draft or accepted)
    assert_compiled_nothing(engine)
