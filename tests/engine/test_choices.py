"""`n`, and what a result says beside its tokens."""

import pytest

from hpu_runner import RequestError, SamplingParams
from hpu_runner.text.tokenizer import Tokenizer
from tests.support.byte_tokenizer import END, START
from tests.support.tokenizer_layouts import write_case

PROMPT = list(range(10, 75))
SAMPLED = SamplingParams(max_tokens=6, temperature=1, seed=7, ignore_eos=True)


def tokens_of(result):
    return [tuple(choice.token_ids) for choice in result.choices]


def test_answers_share_the_prompt_and_differ_under_one_seed(engine_for):
    engine = engine_for("llama", block_size=8, max_num_batched_tokens=32)
    [result] = engine.generate([PROMPT], SAMPLED.replace(n=4))
    assert engine.stats()["scheduled_tokens"] == 65 + 3 * 1 + 4 * 5
    [alone, next_seed] = engine.generate([PROMPT] * 2, [SAMPLED, SAMPLED.replace(seed=8, n=4)])
    assert len({*tokens_of(result), *tokens_of(next_seed)}) == 8
    assert result.token_ids == result.choices[0].token_ids == alone.token_ids
    assert alone.choices is None


def test_more_answers_than_slots_or_blocks_are_the_same_answers(engine_for):
    params = [SAMPLED, SAMPLED.replace(n=9), SAMPLED.replace(n=1)]
    roomy = engine_for("llama").generate([PROMPT] * 3, params)
    tight = engine_for("llama", max_num_seqs=3, block_size=4, num_blocks=19, enable_overlap=True)
    assert tight.generate([PROMPT] * 3, params) == roomy
    assert [len(result.choices or ()) for result in roomy] == [0, 9, 1]


def test_each_answer_has_the_fields_of_one(engine_for):
    engine, chat = engine_for("llama"), [{"role": "user", "content": "hi"}]
    params = SamplingParams(max_tokens=3, logprobs=2, prompt_logprobs=1, tools=[])
    [one, two] = engine.generate([chat] * 2, [params, params.replace(n=2)])
    assert two.choices == [one, one]


def test_a_refused_prompt_is_one_error_and_keeps_the_others_places(engine_for):
    params = [SAMPLED.replace(n=3), SAMPLED.replace(n=2), SamplingParams(n=2, num_beams=2), SAMPLED]
    deltas = list(engine_for("llama").stream([[], [5], [5], [5]], params))
    results = {delta.index: delta.result for delta in deltas if delta.result}
    assert [delta.index for delta in deltas].count(1) == 1
    assert "empty" in results[0].error and "n must be 1" in results[2].error
    assert results[1].choices[0] == results[3]


@pytest.mark.parametrize(("name", "count"), [("llama", 2), ("t5", 3)])
def test_prompt_tokens_are_the_users(engine_for, name, count):
    [result] = engine_for(name).generate(["ab"], SamplingParams(max_tokens=1))
    assert (
        result.prompt_tokens == count
    )  # T5's tokenizer adds an end, and the decoder's start is ours


def test_alternatives_come_with_their_text(engine_for):
    engine = engine_for("llama")
    [result] = engine.generate(
        ["ab"], SamplingParams(max_tokens=1, logprobs=64, prompt_logprobs=64)
    )
    letters = {
        engine.tokenizer.encode(letter)[0]: letter for letter in "abcdefghijklmnopqrstuvwxyz"
    }
    for [top], [texts] in (
        (result.top_logprobs, result.top_tokens),
        (result.prompt_top_logprobs, result.prompt_top_tokens),
    ):
        spelled = dict(zip(top, texts, strict=True))
        seen = letters.keys() & spelled.keys()
        assert seen and all(spelled[token] == letters[token] for token in seen)


def test_a_tokens_text_keeps_its_space(tmp_path):
    tokenizer = Tokenizer(write_case("unigram", tmp_path))
    assert "".join(map(tokenizer.spelling, tokenizer.encode("the cat"))) == " the cat</s>"


def test_the_public_tokenizer(engine_for):
    tokenizer = engine_for("llama").tokenizer
    text = tokenizer.render_chat([{"role": "user", "content": "é"}])
    assert text == "<|start|>user\né<|end|>\n<|start|>assistant\n"
    tokens = tokenizer.encode(text, add_special_tokens=False)
    assert (tokens[0], tokenizer.eos_token_id) == (START, END)
    assert tokenizer.decode(tokens, skip_special_tokens=False) == text
    assert tokenizer.decode(tokens) == "user\né\nassistant\n"
    for bad in (lambda: tokenizer.encode(5), lambda: tokenizer.decode([-1])):
        with pytest.raises(RequestError):
            bad()
