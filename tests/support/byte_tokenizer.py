"""The tiny checkpoints' tokenizer: four special tokens, every byte of UTF-8, and four merges."""

import json

SPECIAL = ["<|pad|>", "<|start|>", "<|end|>", "<|stop|>"]
PAD, START, END, STOP = range(4)
MERGES = [("t", "h"), ("th", "e"), ("i", "n"), ("Ġ", "a")]
UTF8_BYTES = [byte for byte in range(0xF5) if byte not in (0xC0, 0xC1)]
VOCAB_SIZE = len(SPECIAL) + len(UTF8_BYTES) + len(MERGES)  # 251, a prime

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|start|>{{ message['role'] }}\n{{ message['content'] }}{{ eos_token }}\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# What surrounds one text and a pair of them, as (piece, token type).
FRAMES = {
    "bert": ([(START, 0), ("A", 0), (END, 0)], [("B", 1), (END, 1)]),
    "t5": ([("A", 0), (END, 0)], [("B", 0), (END, 0)]),
}


def byte_symbols():
    """How byte-level BPE spells each byte: printable ones as they are, the rest from U+0100 on."""
    hidden = [*range(33), *range(127, 161), 173]
    return [chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in UTF8_BYTES]


def framing(first, second):
    def piece(what, token_type):
        if what in ("A", "B"):
            return {"Sequence": {"id": what, "type_id": token_type}}
        return {"SpecialToken": {"id": SPECIAL[what], "type_id": token_type}}

    return {
        "type": "TemplateProcessing",
        "single": [piece(*part) for part in first],
        "pair": [piece(*part) for part in first + second],
        "special_tokens": {
            text: {"id": text, "ids": [i], "tokens": [text]} for i, text in enumerate(SPECIAL)
        },
    }


def write_tokenizer(folder, model_type):
    pieces = [*SPECIAL, *byte_symbols(), *("".join(pair) for pair in MERGES)]
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    bytewise = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": text, "special": True, **plain} for i, text in enumerate(SPECIAL)
        ],
        "pre_tokenizer": bytewise,
        "post_processor": framing(*FRAMES[model_type]) if model_type in FRAMES else None,
        "decoder": bytewise,
        "model": {
            "type": "BPE",
            "vocab": {piece: i for i, piece in enumerate(pieces)},
            "merges": [" ".join(pair) for pair in MERGES],
        },
    }
    config = {"pad_token": SPECIAL[PAD], "bos_token": SPECIAL[START], "eos_token": SPECIAL[END]}
    if model_type not in FRAMES:
        config["chat_template"] = CHAT_TEMPLATE
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(config), encoding="utf-8")
