"""Structured output. The tiny models' weights are random, so only the masks keep them in line."""

import json
import subprocess
import sys
import threading

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from hpu_runner import Engine, RequestError, SamplingParams
from hpu_runner.text.structured import compiler, library
from hpu_runner.text.structured.constraint import Constraint
from hpu_runner.text.structured.spellings import token_spellings
from hpu_runner.text.tokenizer import Tokenizer
from tests.support import tokenizer_layouts as layouts
from tests.support.byte_tokenizer import END, PAD, STOP
from tests.support.constraints import CONSTRAINTS, assert_obeys
from tests.support.on_card import assert_compiled_nothing, card_engine, write_variant

PLAIN = SamplingParams(max_tokens=6, ignore_eos=True)


@pytest.fixture(scope="module")
def engine(checkpoint):
    with Engine.from_pretrained(
        checkpoint("llama"), backend="cpu", dtype="float32", threads=1
    ) as engine:
        yield engine


def sampled(constraints, each):
    hot = {"temperature": 3, "max_tokens": 150}
    return [SamplingParams(**hot, **one, seed=seed) for seed in range(each) for one in constraints]


def assert_all_obey(engine, params, prompt="the boat"):
    results = engine.generate([prompt] * len(params), params)
    for own, result in zip(params, results, strict=True):
        assert (result.finish_reason, result.error) == ("stop", None)
        assert_obeys(own, result.text)
    return results


def test_sampled_output_obeys_each_kind_and_is_not_narrowed(engine):
    params = sampled(CONSTRAINTS, 30)
    texts = [result.text for result in assert_all_obey(engine, params)]
    assert set(texts[2::5]) >= {"in the", " a", "🙂", 'say "<|end|>"\n'}
    assert {"code" in json.loads(text) for text in texts[::5]} == {False, True}


def test_each_of_n_answers_obeys_on_its_own(engine):
    params = SamplingParams(**CONSTRAINTS[3], temperature=3, seed=0, n=4)
    [result] = engine.generate(["a"], params)
    for choice in result.choices:
        assert_obeys(params, choice.text)
    assert len({choice.text for choice in result.choices}) > 1


def test_the_reference_back_end_obeys(engine_for):
    assert_all_obey(engine_for("llama", backend="reference"), sampled(CONSTRAINTS[1:], 1))


def test_a_card_obeys_through_drafts_and_compiles_nothing(checkpoint):
    settings = {"max_num_seqs": 2, "enable_overlap": True, "speculative_method": "ngram"}
    with card_engine(checkpoint("llama"), **settings) as engine:
        assert_all_obey(engine, sampled([*CONSTRAINTS[1:4], {"regex": "(abc|abd){9}"}], 2))
        assert_compiled_nothing(engine)
        stats = engine.stats()
        assert stats["accepted_tokens"] and stats["device"]["host_syncs"] <= stats["steps"]


@pytest.mark.parametrize("layout", [layouts.byte_level, layouts.sentencepiece, layouts.unigram])
def test_each_kind_of_tokenizer_under_a_padded_vocabulary(engine_for, tmp_path, layout):
    folder, tokenizer = with_480_tokens(tmp_path), layout()
    tokenizer.save(str(folder / "tokenizer.json"))
    assert tokenizer.get_vocab_size() < 480

    wide = "" if layout is layouts.unigram else "北"  # which has no tokens for bytes
    options = [{"regex": f"( ?(the|boat|{wide}x)){{1,3}}"}, {"regex": "[^#]{4}"}]
    options += [{"regex": " the"}, {"regex": "the"}]
    engine = engine_for(folder)
    params = sampled(options, 8)
    for prompt in ("the boat", [0]):  # after no text, SentencePiece drops a leading space
        results = assert_all_obey(engine, params, prompt)
        assert max(max(x.token_ids) for x in results) < tokenizer.get_vocab_size()
    if not wide:
        [result] = engine.generate(["the"], SamplingParams(regex="a北"))
        assert "regex cannot be followed: no token" in result.error


def with_480_tokens(folder):
    write_variant("llama", folder, eos_token_id=0, vocab_size=480)
    tensors = load_file(folder / "model.safetensors")
    for name in tensors.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        tensors[name] = np.concatenate([tensors[name], -tensors[name]])[:480]
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(("method", "overlap"), [("ngram", True), ("draft_model", False)])
def test_speculation_changes_nothing(engine, engine_for, checkpoint, method, overlap):
    repeating = [{"regex": "(abc|abd){5,9}"}, {"grammar": 'start: "xyz"~4..8 "x"?'}, CONSTRAINTS[0]]
    params = [own.replace(logprobs=2) for own in sampled(repeating, 3)]
    # A draft model knows no grammar, so only a loose one lets its drafts through.
    params[:0] = [SamplingParams(regex=f"[^{x}]{{40}}", ignore_eos=True) for x in "#a"]
    model = checkpoint("llama") if method == "draft_model" else None
    settings = {"speculative_method": method, "speculative_model": model, "enable_overlap": overlap}
    drafting = engine_for("llama", max_num_seqs=2, **settings)
    prompts = ["abcabd xyzxyz"] * len(params)
    assert drafting.generate(prompts, params) == engine.generate(prompts, params)
    assert 0 < drafting.stats()["accepted_tokens"] < drafting.stats()["draft_tokens"]


def test_a_tokenizer_whose_tokens_have_no_fixed_text_is_refused(tmp_path):
    with pytest.raises(RequestError, match="decodes with WordPiece"):
        token_spellings(Tokenizer(layouts.write_case("wordpiece", tmp_path)), 10)


def test_any_end_token_ends_a_whole_output_and_no_other(engine):
    for end, options in ((END, {}), (STOP, {}), (PAD, {"stop_token_ids": [PAD]})):
        eager = SamplingParams(regex="[xy]{3,}", logit_bias={end: 100}, **options)
        early, late = engine.generate(["a", "a"], [eager, eager.replace(min_tokens=5)])
        assert (len(early.text), early.token_ids[-1], early.finish_reason) == (3, end, "stop")
        assert (len(late.text), late.token_ids[-1]) == (5, end)


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"regex": "xyz", "max_tokens": 3}, "xyz", "stop"),
        ({"regex": "xyz", "max_tokens": 2}, "xy", "length"),
        ({"regex": "xyz", "min_tokens": 9}, "xyz", "stop"),
        ({"regex": "xyz", "stop": "z"}, "xy", "stop"),
        ({"regex": "x+", "ignore_eos": True, "max_tokens": 9}, "x" * 9, "length"),
        ({"regex": "", "min_tokens": 2}, "", "stop"),
        ({"choice": ["x", "y"], "bad_words": ["x"]}, "y", "stop"),
        ({"choice": ["x"], "bad_words": ["x"]}, "", "error"),
        ({"grammar": 'start: "x" <|pad|> "y"'}, "xy", "stop"),
    ],
)
def test_with_the_other_options(engine, options, text, reason):
    deltas = list(engine.stream(["a"], SamplingParams(**options, logprobs=3)))
    result = deltas[-1].result
    assert (result.text, result.finish_reason) == (text, reason)
    assert "".join(delta.text for delta in deltas) == text
    assert len(result.logprobs) == len(result.token_ids)
    assert all(np.isfinite(list(top.values())).all() for top in result.top_logprobs)


def test_a_bad_definition_fails_its_own_request(engine):
    chain = "".join(f'r{i}: r{i + 1} "a"\n' for i in range(20_000))
    bad = {
        "json_schema cannot be compiled: Invalid type": {"json_schema": {"type": "text"}},
        "uniqueItems": {"json_schema": {"type": "array", "uniqueItems": True}},
        "Unsatisfiable": {"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}},
        "only what JSON can": {"json_schema": {"const": float("nan")}},
        "look-around": {"regex": "(?=a)b"},
        "the limit is 1,048,576": {"regex": "a" * 2**21},
        "lone surrogate": {"choice": ["\ud83d"]},
        "'x' not found": {"grammar": "root ::= x"},
        "unknown special token": {"grammar": "start: <|other|>"},
        "grammar is nested too deeply": {"grammar": f'start: r0\n{chain}r20000: "a"'},
        "cannot be combined with regex": {"regex": "a", "num_beams": 2},
    }
    params = [*(SamplingParams(**one) for one in bad.values()), SamplingParams(regex="xy"), PLAIN]
    *failed, good, plain = engine.generate(["a"] * len(params), params)
    for words, result in zip(bad, failed, strict=True):
        assert result.finish_reason == "error" and words in result.error
    assert (good.text, [plain]) == ("xy", engine.generate(["a"], PLAIN))
    with pytest.raises(RequestError, match="regex and choice cannot be combined"):
        SamplingParams(regex="a", choice=["a"])


def test_a_slow_compilation_stalls_no_other_request(engine_for, monkeypatch):
    release, compile_now, compiled = threading.Event(), compiler.Compiler._compile, []

    def slowly(self, definition):
        compiled.append(definition.text)
        assert definition.text != "slow" or release.wait(60)
        return compile_now(self, definition)

    monkeypatch.setattr(compiler.Compiler, "_compile", slowly)
    engine = engine_for("llama", max_num_seqs=1)
    slow, quick = SamplingParams(regex="slow"), SamplingParams(regex="quick")
    abandoned = engine.stream(["a"] * 2, [slow, PLAIN], partial=False)
    assert next(abandoned).index == 1
    abandoned.close()
    deltas = engine.stream(["a"] * 7, [*[slow] * 5, quick, PLAIN], partial=False)
    assert {next(deltas).index, next(deltas).index} == {5, 6}
    release.set()
    assert [delta.text for delta in deltas] == ["slow"] * 5
    assert compiled == ["slow", "quick"]


@pytest.mark.parametrize("rolls_back", [False, True])
def test_each_drafted_position_gets_exactly_the_tokens_that_fit(rolls_back):
    pieces = [b"a", b"b", b"ab", b"ba", b"c", b"bc", b"", "<end>", *[b""] * 24]
    texts, end = ["ab", "abab", "ababc", "abc"], 7
    grammar = library.translate("choice", json.dumps(texts), after_space=False)
    matcher = library.make_matcher(library.make_vocabulary(pieces), grammar)
    constraint = Constraint(matcher, {end}, len(pieces), rolls_back=rolls_back)

    def fitting(text):
        longer = [text + piece.decode() for piece in pieces[:6]]
        fits = [t for t, start in enumerate(longer) if any(x.startswith(start) for x in texts)]
        return [sum(1 << t for t in fits) | (text in texts) << end]

    anything = [-1]
    assert constraint.bitmask([0, 3, 1]).tolist() == list(map(fitting, ["", "a", "aba", "abab"]))
    assert constraint.bitmask([2, 1, 0]).tolist() == [fitting(""), fitting("ab"), *[anything] * 2]
    assert constraint.consume([0]) == 1 and not constraint.is_over
    assert constraint.bitmask([5, 0]).tolist() == [fitting("a"), anything, anything]
    assert constraint.bitmask([1, end]).tolist() == [fitting("a"), fitting("ab"), anything]
    assert (constraint.consume([5, 0, 0]), constraint.is_over, constraint.error) == (1, True, None)


def test_the_library_is_not_imported_until_it_is_needed():
    script = "import sys, hpu_runner.engine.engine; sys.exit('llguidance' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
