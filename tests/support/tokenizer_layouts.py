"""Tiny tokenizers in the four usual layouts, and the ways in which a checkpoint amends them.

After a change here, remake tests/oracle/text.json.
"""

import json
import string

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

WORDS = ["the", "boat", "sails", "north", "The", "Boat", "user", "assistant"]
LETTERS = [*string.ascii_letters, *string.digits, *string.punctuation]
TEXTS = [
    "The Boat sails north.",
    " the boat",
    "the  boat \n\tsails ",
    "Café 北京 🙂 1234",
    "<turn>user\nthe boat<over> the<over>the",
    "a <mask> b [MASK] <extra_id_0>the</s> the<s>the <|endoftext|>",
    "the <Tag> <tag> boats",
]


def bpe(alphabet, space, **options):
    """Each word is one token after `space`, and two without it."""
    pieces, merges = list(alphabet), []
    for word in [*(space + word for word in WORDS), *(word[:-1] for word in WORDS)]:
        for end in range(2, len(word) + 1):
            if word[:end] not in pieces:
                pieces.append(word[:end])
                merges.append((word[: end - 1], word[end - 1]))
    return Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, **options))


def byte_level():
    tokenizer = bpe(["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())], "Ġ")
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


def byte_level_in_steps():
    """Split as Qwen's is, on these tests' texts."""
    tokenizer = byte_level()
    words = Regex(r"[^\n\p{L}\d]?\p{L}+|\d| ?[^\s\p{L}\d]+|\s*\n|\s+(?!\S)|\s+")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    steps = [pre_tokenizers.Split(words, "isolated"), as_bytes]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return tokenizer


def sentencepiece():
    """As Llama 2 was saved."""
    special, raw = ["<unk>", "<s>", "</s>"], [f"<0x{byte:02X}>" for byte in range(256)]
    options = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    tokenizer = bpe([*special, *raw, "▁", *LETTERS], "▁", **options)
    spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(spaces)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", "<s> $A <s> $B", [("<s>", 1)]
    )
    tokenizer.add_special_tokens(special)
    return tokenizer


def sentencepiece_normalized():
    """With an added token that is sought in the normalized text."""
    tokenizer = sentencepiece()
    tokenizer.add_tokens(["<over>"])
    return tokenizer


def wordpiece():
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    letters = [*LETTERS, "é", "北", "京"]
    pieces = [*special, *WORDS, *letters, *(f"##{letter}" for letter in letters)]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=True)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(special)
    return tokenizer


def wordpiece_bare():
    tokenizer = wordpiece()
    tokenizer.post_processor = None
    tokenizer.enable_truncation(5, direction="left")
    return tokenizer


def unigram():
    """As Flan-T5 was saved."""
    special = ["<pad>", "</s>", "<unk>"]
    pieces = [(piece, 0.0) for piece in special] + [(f"▁{word}", -3.0) for word in WORDS]
    pieces += [(piece, -5.0) for piece in ("▁", *LETTERS)] + [("<extra_id_0>", -99.0)]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=2))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "$A </s>", "$A </s> $B </s>", [("</s>", 1)]
    )
    tokenizer.add_special_tokens(special)
    return tokenizer


def added(layout, *tokens):
    """An `added_tokens_decoder` of the layout's own added tokens, and then `tokens`."""
    tokenizer = layout()
    own = tokenizer.get_added_tokens_decoder()
    entries = {at: {"content": t.content, "special": t.special} for at, t in own.items()}
    return entries | dict(enumerate(tokens, tokenizer.get_vocab_size()))


def special(content, **flags):
    return {"content": content, "special": True, **flags}


TURNS = (special("<turn>"), special("<over>"))
GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}
LLAMA = {"tokenizer_class": "LlamaTokenizerFast"}
MASK = {"content": "<mask>", "lstrip": True, "rstrip": True, "normalized": False}

# Name: the layout, config.json's model_type, tokenizer_config.json, and any other files.
CASES = {
    "bpe": (byte_level, "gpt2", {}),
    "bpe, added": (byte_level, "llama", {"added_tokens_decoder": added(byte_level, *TURNS)}),
    "bpe, added with flags": (
        byte_level,
        "gpt2",
        {
            "added_tokens_decoder": added(
                byte_level, special("<over>", rstrip=True), {"content": "boat", "single_word": True}
            )
        },
    ),
    "bpe, flags changed": (
        byte_level,
        "llama",
        {"added_tokens_decoder": {0: special("<|endoftext|>", lstrip=True)}},
    ),
    "bpe, named": (
        byte_level,
        "llama",
        {"eos_token": "<over>", "bos_token": "<turn>", "tag_token": "<tag>"}
        | {"mask_token": MASK | {"__type": "AddedToken"}},
    ),
    "bpe, additional": (byte_level, "gpt2", {"additional_special_tokens": ["<over>", "<turn>"]}),
    "bpe, extra by name": (byte_level, "llama", {"extra_special_tokens": {"tag_token": "<tag>"}}),
    "bpe, older files": (
        byte_level,
        "gpt2",
        {"eos_token": "<|endoftext|>"},
        {
            "special_tokens_map.json": {"eos_token": "<over>", "mask_token": MASK},
            "added_tokens.json": {"<over>": 1001, "<tag>": 1000},
        },
    ),
    "bpe, older files outranked": (
        byte_level,
        "gpt2",
        {"added_tokens_decoder": added(byte_level)},
        {"special_tokens_map.json": {"eos_token": "<over>"}, "added_tokens.json": {"<tag>": 1000}},
    ),
    "bpe, split": (byte_level, "gpt2", {"split_special_tokens": True}),
    "bpe, prefix space": (byte_level, "gpt2", {"add_prefix_space": True}),
    "bpe, prefix space unread": (byte_level, "gpt2", GENERIC | {"add_prefix_space": True}),
    "bpe, prefix space of qwen2": (byte_level_in_steps, "qwen2", {"add_prefix_space": True}),
    "bpe, add_bos_token unread": (byte_level, "gpt2", {"add_bos_token": True}),
    "sentencepiece": (sentencepiece, "llama", {}),
    "sentencepiece, llama": (sentencepiece, "llama", LLAMA),
    "sentencepiece, legacy": (sentencepiece, "llama", LLAMA | {"legacy": True}),
    "sentencepiece, no prefix": (sentencepiece, "llama", LLAMA | {"add_prefix_space": False}),
    "sentencepiece, add_eos_token unread": (
        sentencepiece,
        "llama",
        LLAMA | {"add_bos_token": False, "add_eos_token": True},
    ),
    "sentencepiece, added": (
        sentencepiece,
        "llama",
        LLAMA | {"added_tokens_decoder": added(sentencepiece, *TURNS), "bos_token": None},
    ),
    "sentencepiece, normalized": (sentencepiece_normalized, "llama", LLAMA),
    "sentencepiece, ernie": (sentencepiece, "ernie4_5", LLAMA),
    "wordpiece": (wordpiece, "bert", {}),
    "wordpiece, cased": (wordpiece, "bert", {"do_lower_case": False}),
    "wordpiece, accents": (wordpiece, "bert", {"strip_accents": False}),
    "wordpiece, chinese": (wordpiece, "bert", {"tokenize_chinese_chars": False}),
    "wordpiece, cased unread": (wordpiece, "bert", GENERIC | {"do_lower_case": False}),
    "wordpiece, added": (
        wordpiece,
        "bert",
        {"added_tokens_decoder": added(wordpiece, {"content": "<Tag>"})},
    ),
    "wordpiece, left": (wordpiece, "bert", {"truncation_side": "left"}),
    "wordpiece, no segments": (wordpiece, "bert", {"model_input_names": ["input_ids"]}),
    "wordpiece, bare": (wordpiece_bare, "bert", {}),
    "wordpiece, other frame": (wordpiece, "bert", {"cls_token": "[MASK]"}),
    "unigram": (unigram, "t5", GENERIC),
    "unigram, t5": (unigram, "t5", {"extra_ids": 1}),
    "unigram, added": (
        unigram,
        "t5",
        {"extra_ids": 1, "added_tokens_decoder": added(unigram, *TURNS)},
    ),
}


def write_case(name, folder):
    layout, model_type, config, *others = CASES[name]
    folder.mkdir(parents=True, exist_ok=True)
    layout().save(str(folder / "tokenizer.json"))
    files = {"config.json": {"model_type": model_type}, "tokenizer_config.json": config}
    for file, content in (files | dict(*others)).items():
        (folder / file).write_text(json.dumps(content), encoding="utf-8")
    return folder
