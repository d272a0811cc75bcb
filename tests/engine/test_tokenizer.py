import json
import random

import pytest
from tokenizers import pre_tokenizers

from hpu_runner import ModelError, SamplingParams
from hpu_runner.engine.chat_template import ChatTemplate
from hpu_runner.text import tokenizer as tokenizer_module
from hpu_runner.text.tokenizer import Tokenizer
from tests.oracle import expected
from tests.support.chats import CHATS, write_chat_case
from tests.support.tokenizer_layouts import CASES, TEXTS, byte_level, write_case

LAYOUTS = ["bpe, added", "sentencepiece", "sentencepiece, llama", "wordpiece", "unigram, t5"]


@pytest.mark.parametrize("name", CASES)
def test_tokens_equal_transformers(name, tmp_path):
    tokenizer, right = Tokenizer.find(write_case(name, tmp_path)), expected("text")[name]
    assert [tokenizer.encode(text) for text in TEXTS] == right["ids"]
    assert [tokenizer.decode(ids) for ids in right["ids"]] == right["decoded"]
    pair, segments = tokenizer.encode_typed([TEXTS[0], TEXTS[3]], max_len=12)
    assert pair == right["pair"]
    if name.startswith("wordpiece") and "unread" not in name:
        assert segments == (right["segments"] or [0] * len(pair))
    assert tokenizer.named_tokens == right["named"]


@pytest.mark.parametrize("name", CHATS)
def test_chats_equal_transformers(name, tmp_path):
    _, options, messages, *_ = CHATS[name]
    tokenizer, before = Tokenizer(write_chat_case(name, tmp_path)), json.dumps(messages)
    text = ChatTemplate(tmp_path, tokenizer, 1000).render(messages, SamplingParams(**options))
    assert tokenizer.encode(text, add_special_tokens=False) == expected("text")[f"chat, {name}"]
    assert json.dumps(messages) == before


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"tokenizer_class": "AlbertTokenizer", "add_prefix_space": False}, "add_prefix_space"),
        ({"added_tokens_decoder": {"5": "<x>"}}, "added_tokens_decoder"),
        ({"truncation_side": "middle"}, "truncation_side"),
        ({"eos_token": {"text": "<x>"}}, "eos_token"),
    ],
)
def test_a_setting_that_cannot_be_applied_is_named(config, cause, tmp_path):
    (write_case("unigram", tmp_path) / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match=rf"tokenizer_config\.json: .*{cause}"):
        Tokenizer.find(tmp_path)


def test_a_byte_level_tokenizer_keeps_its_own_splitting_rules(tmp_path):
    saved = byte_level()
    steps = [pre_tokenizers.Split("o", "isolated"), saved.pre_tokenizer]
    saved.pre_tokenizer = pre_tokenizers.Sequence(steps)
    saved.save(str(write_case("bpe", tmp_path) / "tokenizer.json"))
    tokens = Tokenizer.find(tmp_path).encode(" boat")
    assert tokens == saved.encode(" boat").ids != byte_level().encode(" boat").ids


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_long_text_in_pieces_has_the_tokens_of_the_whole(name, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizer_module, "_PIECE_CHARACTERS", 512)
    monkeypatch.setattr(tokenizer_module, "_SEAM_CHARACTERS", 32)
    tokenizer, rng = Tokenizer(write_case(name, tmp_path)), random.Random(0)
    runs = [" " * 700, "th" * 400, "北" * 90, "\n" * 50]
    for _ in range(20):
        text = "".join(rng.choices(TEXTS * 8 + runs, k=rng.randrange(100)))
        assert list(tokenizer.encode_long(text)) == tokenizer.encode(text)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_bad_word_is_banned_wherever_it_stands(name, tmp_path):
    tokenizer = Tokenizer.find(write_case(name, tmp_path))
    banned = tokenizer.encode_bad_words(["boat "])
    for text in ("boat", "the boat", "the\nboat", 'the "boat', "the (boat"):
        tokens = tuple(tokenizer.encode(text, add_special_tokens=False))
        assert any(tokens[-len(word) :] == word for word in banned), text
    assert {tokenizer.decode(list(word)).strip() for word in banned} == {"boat"}
