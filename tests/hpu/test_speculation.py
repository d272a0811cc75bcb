"""Speculation on the simulated card: right tokens, nothing compiled, and one wait a step."""

import pytest

from hpu_runner import SamplingParams
from tests.support.driving import prompt_of
from tests.support.on_card import (
    assert_compiled_nothing,
    assert_greedy_as_reference,
    card_engine,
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


@pytest.mark.parametrize(
    ("name", "settings"),
    [("llama", {"speculative_method": "ngram"}), ("qwen3", {"speculative_model": "llama3"})],
)
def test_rejected_drafts_leave_no_trace(checkpoint, name, settings):
    if "speculative_model" in settings:
        settings = {"speculative_model": checkpoint(settings["speculative_model"])}
    engine = card_engine(checkpoint(name), enable_overlap=True, **LIMITS | settings)
    results, steps, waits, drafted, accepted = counted(engine, PROMPTS, GREEDY)
    assert_greedy_as_reference(reference_engine(checkpoint(name)), PROMPTS, results)
    assert waits <= steps and drafted > accepted
    assert_compiled_nothing(engine)
