"""ERNIE 4.5's tiny checkpoints as Paddle saves them, and a tokenizer as those have it."""

import io
import json

import numpy as np
import sentencepiece
from safetensors.numpy import save_file

from tests.support.checkpoints import MODELS, Tensors, write_json
from tests.support.checkpoints_dense import fuse

ADDED = ["<|IMAGE_PLACEHOLDER|>", "<|LOC_0|>", "<think>"]
SPECIAL = ["<s>", "</s>", "<unk>", "<mask:1>", "<|begin_of_sentence|>", "<|end_of_sentence|>"]
TEMPLATE = (
    "{{ cls_token }}{% for m in messages %}{{ m.role }}: {{ m.content + sep_token }}{% endfor %}"
)
CORPUS = [
    "The lighthouse keeper climbed the stairs at dusk, as she had every evening for 11 years.",
    "She trimmed the wick,  wiped the salt from the glass, and wrote the weather in her book.",
    "北京是中国的首都，北京的天气很好。",  # noqa: RUF001
]


def write_paddle(name, folder, *, root="ernie.", fused=True, drop=(), **settings):
    """The weights that `MODELS` calls `name`, as [in, out] matrices of bfloat16 bits."""
    tensors = Tensors(seed=name)
    config = MODELS[name](tensors) | {"dtype": "bfloat16", "rope_theta": 500000} | settings
    if fused:
        fuse(tensors, ("q_proj", "k_proj", "v_proj"), "qkv_proj")
        fuse(tensors, ("gate_proj", "up_proj"), "up_gate_proj")
    stored = {}
    for key, values in tensors.items():
        if values.ndim == 2 and "embed_tokens" not in key and "moe_statics" not in key:
            values = values.T
        if not key.endswith(("gate.weight", "correction_bias")):
            values = (values.view(np.uint32) >> 16).astype(np.uint16)
        if not key.endswith(drop):
            stored[key.replace("model.", root)] = np.ascontiguousarray(values)
    write_json(folder / "config.json", config)
    save_file(stored, folder / "model.safetensors")
    return folder


def write_sentencepiece(folder, corpus=CORPUS, **settings):
    """Train and write the tokenizer's files. Returns SentencePiece's own encoder."""
    model = io.BytesIO()
    options = {
        "model_type": "bpe",
        "vocab_size": 380,
        "byte_fallback": True,
        "add_dummy_prefix": False,
        "remove_extra_whitespaces": False,
        "normalization_rule_name": "identity",
        "user_defined_symbols": [*"0123456789", *SPECIAL[3:]],
        "num_threads": 1,
        "minloglevel": 2,
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus), model_writer=model, **options | settings
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    encoder = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    names = {"cls_token": SPECIAL[4], "sep_token": SPECIAL[5], "mask_token": SPECIAL[3]}
    names |= {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>", "unk_token": "<unk>"}
    names["additional_special_tokens"] = ADDED[:2]
    added = {text: at for at, text in enumerate(ADDED, len(encoder))}
    (folder / "added_tokens.json").write_text(json.dumps(added, sort_keys=True))
    write_json(folder / "special_tokens_map.json", names)
    own = {"tokenizer_class": "Ernie4_5_Tokenizer", "chat_template": TEMPLATE}
    write_json(folder / "tokenizer_config.json", names | own)
    return encoder
