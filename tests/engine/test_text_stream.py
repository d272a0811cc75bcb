import random

import pytest
import tokenizers
from tokenizers import decoders, models

from hpu_runner.engine.text_stream import TextStream
from hpu_runner.text.tokenizer import Tokenizer

WORDS = ["ok▁E", "ND", "!", "▁the", "▁", "▁E", "a", "b", "ab"]
PIECES = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *WORDS]


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """Like Llama 2's: a leading space is dropped, and unknown characters fall back to bytes."""
    vocabulary = {piece: i for i, piece in enumerate(PIECES)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    tokenizer.add_special_tokens(["<s>"])
    path = tmp_path_factory.mktemp("pieces") / "tokenizer.json"
    tokenizer.save(str(path))
    return Tokenizer(path.parent)


@pytest.fixture(scope="module")
def byte_level(checkpoint):
    return Tokenizer.find(checkpoint("llama"))


def ids(*words):
    return [PIECES.index(word) for word in words]


def play(tokenizer, tokens, stops=(), min_tokens=0):
    """The pieces of text after each token and at the end, and how many tokens were used."""
    stream, taken = TextStream(tokenizer, stops, min_tokens), []
    for token in tokens:
        stopped = stream.push(token)
        taken.append(stream.take())
        if stopped:
            break
    used = len(taken)
    stream.finish(tokens[:used])
    taken.append(stream.take())
    assert "".join(taken) == stream.text
    return taken, used


def test_a_stop_string_over_several_tokens_never_shows(pieces):
    assert play(pieces, ids("ok▁E", "ND", "!", "a"), ["END!"]) == (["ok ", "", "", ""], 3)


def test_held_text_comes_out_when_the_stop_fails_or_the_request_ends(pieces):
    assert play(pieces, ids("ok▁E", "ND", "a"), ["END!"])[0] == ["ok ", "", "ENDa", ""]
    assert play(pieces, ids("ok▁E", "ND"), ["END!"])[0] == ["ok ", "", "END"]


def test_a_stop_counts_only_if_it_ends_after_min_tokens(pieces):
    tokens = ids("a", "b", "!", "a", "b", "!")
    for min_tokens, text, used in [(1, "", 2), (2, "ab!", 5), (4, "ab!", 5), (5, "ab!ab!", 6)]:
        taken, count = play(pieces, tokens, ["ab"], min_tokens)
        assert ("".join(taken), count) == (text, used)


def test_a_stop_spelled_in_bytes_ends_at_once(pieces):
    assert play(pieces, ids("a", "<0x0A>", "b"), ["\n"]) == (["a", "", ""], 2)


def test_characters_over_several_tokens_come_out_whole(byte_level, pieces):
    text = "你好 🙂!"
    taken, _ = play(byte_level, byte_level.encode(text))
    assert [piece for piece in taken if piece] == list(text)
    taken, _ = play(pieces, [*ids(*(f"<0x{b:02X}>" for b in "你好🙂".encode())), *ids("▁the")])
    assert "".join(taken) == "你好🙂 the"


def at_once(tokenizer, tokens, before=()):
    stream = TextStream(tokenizer, before=before)
    stream.finish(tokens)
    return stream.text


@pytest.mark.parametrize("kind", ["pieces", "byte_level"])
def test_any_tokens_stream_as_they_decode_at_once(kind, request):
    tokenizer, rng = request.getfixturevalue(kind), random.Random(0)
    whole = [
        *map(tokenizer.encode, "é你🙂 ab"),
        *([token] for token in ids("<s>", *WORDS)),
        [10**6],
    ]
    strays = [[token] for token in tokenizer.encode("é你🙂")]
    for _ in range(500):
        tokens = [token for run in rng.choices(whole, k=rng.randrange(12)) for token in run]
        assert "".join(play(tokenizer, tokens)[0]) == tokenizer.decode(tokens)
        tokens = [token for run in rng.choices(whole + strays, k=12) for token in run]
        assert "".join(play(tokenizer, tokens, ["never"])[0]) == at_once(tokenizer, tokens)


def test_a_stray_byte_spoils_only_itself(pieces):
    tokens = [*pieces.encode("你"), *ids("<0xE4>", "a", "▁the", "<0xE4>")]
    assert at_once(pieces, tokens) == "你\ufffda the\ufffd"


@pytest.mark.parametrize(
    "before",
    [
        ["a"],
        ["a", "<s>"],
        ["<0xC3>", "<0xA9>"],
        ["a", "<0xC3>"],
        ["a", "<0xEF>", "<0xBF>", "<0xBD>"],
    ],
)
def test_output_keeps_its_first_space_and_repeats_nothing_of_the_prompt(pieces, before):
    assert at_once(pieces, ids("▁the", "▁the"), ids(*before)) == " the the"


def test_a_stop_can_name_a_special_token(pieces):
    tokens = ids("a", "<s>", "!", "<s>", "b", "a")
    assert play(pieces, tokens, ["<s>"]) == (["a", "", ""], 2)
    assert play(pieces, tokens, ["!<s>b"]) == (["a", "", "", "", "", ""], 5)
    assert "".join(play(pieces, tokens, ["<s>a"])[0]) == "a!ba"


def test_any_stops_cut_where_a_search_of_the_whole_text_does(pieces):
    rng = random.Random(0)
    for _ in range(1000):
        tokens = ids(*rng.choices(["a", "b", "ab", "!"], k=8))
        stops = ["".join(rng.choices("ab!", k=rng.randint(2, 4))) for _ in range(3)]
        whole = pieces.decode(tokens)
        ends = [(whole.find(s) + len(s), whole.find(s)) for s in stops if s in whole]
        assert "".join(play(pieces, tokens, stops)[0]) == (whole[: min(ends)[1]] if ends else whole)
