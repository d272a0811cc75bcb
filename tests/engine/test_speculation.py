"""Speculation through the engine. test_invariance.py holds its tokens to those of a plain run."""

import json
import random

import numpy as np
import pytest
from click.testing import CliRunner

from hpu_runner import ConfigError, Engine, SamplingParams
from hpu_runner.cli.main import main
from hpu_runner.model_runner.features.speculation.by_ngram import longest_match
from hpu_runner.model_runner.features.speculation.lengths import DraftCosts
from tests.support import checkpoints
from tests.support.driving import prompt_of
from tests.support.on_card import runner_of, write_variant
from tests.support.windows import poison_free_blocks, write_windowed

GREEDY = SamplingParams(max_tokens=30, ignore_eos=True, logprobs=1)
SEEDED = GREEDY.replace(temperature=1.0, top_k=40, seed=5)
LOOPING = GREEDY.replace(allowed_token_ids=[7])
TIGHT = {"block_size": 4, "num_blocks": 22, "max_num_batched_tokens": 12, "max_model_len": 80}
PROMPTS = [prompt_of(30), prompt_of(5, 1), prompt_of(21) + prompt_of(6, 2)]


@pytest.fixture
def small(tmp_path, monkeypatch):
    """A model with a vocabulary of 50."""
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "VOCAB_SIZE", 50)
        return write_variant("llama", tmp_path / "small")


def drafts_of(engine):
    return engine.stats()["draft_tokens"], engine.stats()["accepted_tokens"]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_model_accepts_every_draft_of_its_own(engine_for, checkpoint, backend):
    """So the draft model's cache is right through chunks, prefix hits and preemption."""
    params = [GREEDY, SEEDED, SEEDED.replace(seed=6)]
    plain = engine_for("llama", backend=backend).generate(PROMPTS, params)
    engine = engine_for("llama", backend=backend, speculative_model=checkpoint("llama"), **TIGHT)
    results = engine.generate(PROMPTS, params)
    assert [each.token_ids for each in results] == [each.token_ids for each in plain]
    drafted, accepted = drafts_of(engine)
    assert drafted == accepted > 40
    assert engine.stats()["preemptions"] and engine.stats()["prefix_cache_hit_tokens"]


@pytest.mark.parametrize("name", ["mistral", "gemma2"])
def test_drafts_keep_to_a_sliding_window(engine_for, tmp_path, name):
    folder, params = write_windowed(name, tmp_path, 6), [GREEDY, LOOPING, SEEDED]
    plain = engine_for(folder, max_model_len=80).generate(PROMPTS, params)
    for method in ({"speculative_method": "ngram"}, {"speculative_model": folder}):
        engine = engine_for(folder, **TIGHT | method | {"num_blocks": 40})
        poison_free_blocks(engine)
        assert engine.generate(PROMPTS, params) == plain
        assert drafts_of(engine)[1] > 20


def test_the_draft_model_does_not_run_a_cached_prefix_again(engine_for, checkpoint, monkeypatch):
    engine = engine_for("llama", speculative_model=checkpoint("llama"), block_size=4)
    model, prefills = runner_of(engine)._draft, []
    run = model.run

    def counting(passes):
        prefills[-1] += sum(meta.prefill.num_tokens for meta, _ in passes)
        return run(passes)

    monkeypatch.setattr(model, "run", counting)
    for end in (1, 2):
        prefills.append(0)
        engine.generate([[*prompt_of(40), end]], GREEDY)
    assert prefills == [41, 0]


def test_a_draft_model_that_fails_is_seldom_asked(engine_for, checkpoint):
    engine = engine_for("llama", speculative_model=checkpoint("llama3"))
    so_far = [
        drafts_of(engine) for _ in engine.stream([prompt_of(5)], GREEDY.replace(max_tokens=200))
    ]
    (early, _), (drafted, accepted) = so_far[20], so_far[-1]
    assert accepted <= 1 and 0 < early < drafted < 15


@pytest.mark.parametrize(("draft", "drafting"), [("llama", [0, 1, 2, 3]), ("llama3", [0])])
def test_only_a_draft_model_that_pays_keeps_reading_long_prompts(
    engine_for, checkpoint, draft, drafting
):
    engine, drafted = engine_for("llama", speculative_model=checkpoint(draft)), [0]
    for seed in range(4):
        engine.generate([prompt_of(100, seed)], GREEDY)
        drafted.append(drafts_of(engine)[0])
    assert np.diff(drafted).nonzero()[0].tolist() == drafting


def test_a_draft_model_may_have_fewer_tokens(engine_for, small):
    engine = engine_for("llama", speculative_model=small)
    params = SEEDED.replace(top_k=100)
    assert engine.generate(PROMPTS, params) == engine_for("llama").generate(PROMPTS, params)
    assert drafts_of(engine)[0]


def test_a_stop_string_ends_a_request_among_its_accepted_drafts(engine_for):
    engine = engine_for("llama", speculative_method="ngram")
    (letter,) = engine._intake.tokenizer_for("text").encode("a", add_special_tokens=False)
    params = GREEDY.replace(allowed_token_ids=[letter], stop="aaaa")
    [result] = engine.generate([[letter] * 20], params)
    assert (result.token_ids, result.text, len(result.logprobs)) == ([letter] * 4, "", 4)
    assert drafts_of(engine)[1] > 4


def test_likelier_drafts_and_smaller_batches_draft_more():
    def length(rate, rows, room=63):
        chances = np.tile(rate ** np.arange(1, 8), (rows, 1))
        return DraftCosts(ridge_rows=8, draft_pass=0.1).best_lengths(chances, rows, room).mean()

    def by_formula(rate):
        times = [((64 + (k + 1) ** 2) / 65) ** 0.5 + 0.1 * k for k in range(8)]
        return max(range(8), key=lambda k: (1 - rate ** (k + 1)) / times[k])

    for rate in (0.1, 0.4, 0.7, 0.8, 0.95):
        assert length(rate, 1) == by_formula(rate)
    assert length(0.7, 1) > length(0.7, 4) > length(0.7, 16) == 0
    assert length(0.95, 1, room=2) == 2


def test_the_longest_and_latest_match_is_found():
    rng = random.Random(0)
    for _ in range(300):
        # The bytes of these tokens also match across their borders.
        text = rng.choices([0, 1, 256, 65536][: rng.randint(1, 4)], k=rng.randint(1, 30))
        matches = [
            (length, end)
            for length in (1, 2, 3, 4, 6, 8, 12, 16)
            for end in range(length, len(text))
            if text[end - length : end] == text[-length:]
        ]
        assert longest_match(np.int32(text).tobytes()) == max(matches, default=(0, 0))


def test_the_profile_reports_acceptance(engine_for, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("HPU_PROFILE_LOG", log := str(tmp_path / "run.log"))
    settings = {"speculative_model": checkpoint("llama3"), "max_num_seqs": 2}
    with Engine.from_pretrained(checkpoint("llama"), backend="cpu", **settings) as engine:
        engine.generate(PROMPTS[:2], GREEDY)
        engine.generate([prompt_of(9, 3)], LOOPING)
        drafted, accepted = drafts_of(engine)

    def profile(*arguments):
        return CliRunner().invoke(main, ["profile", *arguments, log]).stdout

    work = json.loads(profile("report", "--json"))["work"]
    assert (work["draft_tokens"], work["accepted_tokens"]) == (drafted, accepted)
    assert (work["prefill_tokens"], work["decode_tokens"]) == (30 + 5 + 9, 3 * 29)
    assert work["max_decode_batch"] == 2
    assert f"{drafted} draft tokens, {accepted} accepted" in profile("report")


@pytest.mark.parametrize(
    ("model", "settings", "reason"),
    [
        ("llama", {"speculative_method": "draft_model"}, "needs a speculative_model"),
        ("llama", {"speculative_method": "ngram", "speculative_model": "llama"}, "takes no"),
        ("llama", {"num_speculative_tokens": 3}, "needs a speculative_method"),
        ("bert", {"speculative_method": "ngram"}, "needs a causal language model"),
        ("llama", {"speculative_model": "t5"}, "is no causal language model"),
        ("llama", {"speculative_model": "gpt2"}, "only 512 positions: lower max_model_len"),
    ],
)
def test_what_cannot_speculate_is_refused(engine_for, checkpoint, model, settings, reason):
    if "speculative_model" in settings:
        settings = settings | {"speculative_model": checkpoint(settings["speculative_model"])}
    with pytest.raises(ConfigError, match=reason):
        engine_for(model, **settings)


def test_a_draft_model_with_other_tokens_is_refused(engine_for, amended, checkpoint, small):
    with pytest.raises(ConfigError, match="its vocabulary is larger"):
        engine_for(small, speculative_model=checkpoint("llama"))
    path = amended("llama") / "tokenizer.json"
    tokenizer = json.loads(path.read_bytes())
    vocab = tokenizer["model"]["vocab"]
    tokenizer["model"]["vocab"] = dict(zip(vocab, reversed(vocab.values()), strict=True))
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(ConfigError, match="their tokenizers differ"):
        engine_for("llama", speculative_model=path.parent)
