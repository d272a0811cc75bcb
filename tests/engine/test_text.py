"""Text into an engine and out of it, with checkpoints as they are really saved."""

import math

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file
from tokenizers import decoders, models, pre_tokenizers

from hpu_runner import Engine, ModelError, RequestError, RunnerError, SamplingParams
from tests.support.byte_tokenizer import END, PAD, SPECIAL, START, STOP, framing

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PIECES = [*SPECIAL, "▁the", "▁boat", "▁sails"]
SAILS = PIECES.index("▁sails")
BRIEF = SamplingParams(max_tokens=6, logprobs=0, ignore_eos=True)
STARTS = {"post_processor": framing([(START, 0), ("A", 0)], [("B", 0)])}


def only(token, count=2, **options):
    return SamplingParams(max_tokens=count, allowed_token_ids=[token], **options)


def with_pieces(folder):
    """Llama 2's layout: a word starts with its space, and decoding drops the first."""
    tokenizer = tokenizers.Tokenizer(models.Unigram([(piece, -1.0) for piece in PIECES], 0))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def test_output_continues_the_prompts_text(engine_for, amended):
    engine = engine_for(with_pieces(amended("llama")))
    whole, stopped = engine.generate(["the boat"] * 2, [only(SAILS), only(SAILS, stop=" sails")])
    assert whole.text == " sails sails"
    assert (stopped.text, stopped.token_ids) == ("", [SAILS])
    assert [delta.text for delta in engine.stream(["the boat"], only(SAILS))] == [" sails"] * 2


def test_an_answer_to_a_source_text_is_a_text_of_its_own(engine_for, amended):
    [result] = engine_for(with_pieces(amended("t5"))).generate(["the boat"], only(SAILS))
    assert result.text == "sails sails"


def test_a_bad_word_that_is_shorter_after_a_space():
    with Engine.from_pretrained(SMOLLM2, backend="cpu", dtype="float32") as engine:
        params = SamplingParams(max_tokens=4, bad_words=["Madrid"])
        [result] = engine.generate(["The capital of Spain is"], params)
    assert result.token_ids == [260, 3575, 282, 260]  # from transformers


def test_a_stop_that_is_a_special_token(engine_for):
    [result] = engine_for("llama").generate(["a"], only(START, 5, stop="<|start|>"))
    assert (result.token_ids, result.text, result.finish_reason) == ([START], "", "stop")


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("llama", lambda engine, text: engine.generate([text], BRIEF)),
        ("llama", lambda engine, text: engine.perplexity(text)),
        ("t5", lambda engine, text: engine.generate([text], BRIEF)),
        ("bert", lambda engine, text: engine.embed([text])),
        ("bert-rerank", lambda engine, text: engine.rerank(text, [text])),
    ],
)
def test_tokens_added_in_the_settings_alone_count_in_every_job(engine_for, amended, name, call):
    decoder = {STOP: {"content": SPECIAL[STOP], "special": True}}
    folder = amended(
        name, tokenizer={"added_tokens": []}, tokenizer_config={"added_tokens_decoder": decoder}
    )
    assert call(engine_for(folder), "a<|stop|>b") == call(engine_for(name), "a<|stop|>b")


@pytest.mark.parametrize("decoder", [None, {END: {"content": SPECIAL[END], "special": True}}])
def test_the_tokenizers_end_token_ends_a_request(engine_for, amended, decoder):
    ends = {"eos_token_id": PAD}
    settings = {"added_tokens_decoder": decoder}
    folder = amended("llama", config=ends, generation_config=ends, tokenizer_config=settings)
    params = [only(END), only(PAD), only(END, ignore_eos=True)]
    results = engine_for(folder).generate(["a"] * 3, params)
    assert [result.finish_reason for result in results] == ["stop", "stop", "length"]


def test_truncation_takes_the_tokenizers_side(engine_for, amended):
    folder = amended("bert", tokenizer_config={"truncation_side": "left"})
    engine = engine_for(folder, max_model_len=6)
    assert engine.embed(["x" * 10**4 + "0123"], truncate=True) == engine.embed(["0123"])


def test_each_window_of_perplexity_has_the_start_token(engine_for, amended):
    engine, text = engine_for(amended("llama", tokenizer=STARTS)), "0123456789"
    windows = {"01234": 5, "34567": 3, "6789": 2}  # each gets the start token; how many are new
    results = engine.generate([*windows], SamplingParams(max_tokens=1, prompt_logprobs=0))
    scored = [r.prompt_logprobs[-new:] for r, new in zip(results, windows.values(), strict=True)]
    result = engine.perplexity(text, window=6, stride=3)
    assert result.tokens == 10
    assert result.perplexity == pytest.approx(math.exp(-sum(map(sum, scored)) / 10))


def test_perplexity_encodes_a_piece_at_a_time_and_checks_its_sizes_first(engine_for, monkeypatch):
    engine, lengths = engine_for("llama"), []
    tokenizer = engine._intake.tokenizer_for("text")
    encode = tokenizer._encode

    def counted(texts, *arguments, **options):
        lengths.append(len(texts[0]))
        return encode(texts, *arguments, **options)

    monkeypatch.setattr(tokenizer, "_encode", counted)
    with pytest.raises(RequestError, match="stride"):
        engine.perplexity("the boat " * 20_000, stride=0)
    assert lengths == []
    engine.close()  # so that the text is encoded, and nothing runs
    with pytest.raises(RunnerError, match="closed"):
        engine.perplexity("the boat " * 20_000)
    assert sum(lengths) >= 180_000 and max(lengths) <= 2**15


def test_sampling_defaults_apply_on_request_and_are_named_otherwise(engine_for, amended, caplog):
    defaults = {"repetition_penalty": 3, "max_new_tokens": 30, "no_repeat_ngram_size": 2}
    folder = amended("llama", generation_config=defaults | {"top_p": 1.0})
    released, params = engine_for(folder), SamplingParams(ignore_eos=True)
    assert "repetition_penalty 3, max_new_tokens 30: not applied" in caplog.text
    caplog.clear()
    auto = engine_for(folder, generation_config="auto")
    assert caplog.messages == ["generation_config.json has no_repeat_ngram_size 2: never applied"]

    plain = params.replace(max_tokens=30, repetition_penalty=1)
    penalized, unpenalized = released.generate(
        ["a"] * 2, [plain.replace(repetition_penalty=3), plain]
    )
    assert penalized != unpenalized
    assert auto.generate(["a"] * 2, [params, plain]) == [penalized, unpenalized]
    assert len(released.generate(["a"], params)[0].token_ids) == 256
    assert len(auto.generate(["a"], params.replace(num_beams=2))[0].token_ids) == 30


@pytest.mark.parametrize(
    ("defaults", "temperature"),
    [
        ({"do_sample": True}, 1),
        ({"do_sample": False, "temperature": 5}, 0),
        ({"temperature": 5}, 5),
    ],
)
def test_do_sample_decides_whether_to_sample(engine_for, amended, defaults, temperature):
    auto = engine_for(amended("llama", generation_config=defaults), generation_config="auto")
    seeded = BRIEF.replace(seed=1, max_tokens=20)
    right = engine_for("llama").generate(["a"], seeded.replace(temperature=temperature))
    assert auto.generate(["a"], seeded) == right


def test_a_default_out_of_range_is_refused_only_if_it_would_apply(engine_for, amended):
    folder = amended("llama", generation_config={"top_p": 7})
    engine_for(folder)
    with pytest.raises(ModelError, match=r"generation_config\.json: top_p"):
        engine_for(folder, generation_config="auto")


def test_a_rerankers_sigmoid_applies_on_request_and_is_named_otherwise(engine_for, amended, caplog):
    def score(activation, **settings):
        config = {"sentence_transformers": {"activation_fn": f"torch.nn.{activation}"}}
        engine = engine_for(amended("bert-rerank", config=config), **settings)
        return engine.rerank("q", ["a"])[0].score

    logit = score("Sigmoid")
    assert "activation 'Sigmoid': not applied" in caplog.text
    assert score("Identity", generation_config="auto") == logit
    assert score("Sigmoid", generation_config="auto") == pytest.approx(1 / (1 + math.exp(-logit)))
    with pytest.raises(ModelError, match="Tanh"):
        score("Tanh", generation_config="auto")


@pytest.mark.parametrize(
    ("architecture", "head"),
    [
        ("BertForMaskedLM", "cls.predictions.transform.LayerNorm.gamma"),
        ("BertForTokenClassification", "classifier.weight"),
    ],
)
def test_bert_embeds_under_any_head_and_in_older_spelling(engine_for, amended, architecture, head):
    path = amended("bert", config={"architectures": [architecture]}) / "model.safetensors"
    tensors = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value
        for name, value in load_file(path).items()
    }
    save_file(tensors | {head: np.zeros(3, np.float32)}, path)
    assert engine_for(path.parent).embed(["a b"]) == engine_for("bert").embed(["a b"])


def test_a_decoder_runs_with_a_value_head_and_in_older_spelling(engine_for, amended):
    path = amended("llama", config={"architectures": ["LLaMAForCausalLM"]}) / "model.safetensors"
    save_file(load_file(path) | {"v_head.summary.weight": np.zeros(3, np.float32)}, path)
    assert engine_for(path.parent).generate("a", BRIEF) == engine_for("llama").generate("a", BRIEF)


@pytest.mark.parametrize(
    "bare", [[{"role": "user", "content": "hi"}] * 2, [5, 6], np.array([5, 6])]
)
def test_one_prompt_outside_a_list_gets_one_hint(engine_for, bare):
    with pytest.raises(RequestError, match="put them in a list"):
        engine_for("llama").generate(bare)
