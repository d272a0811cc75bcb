"""Tiny checkpoints that embed, rerank or classify. The oracle is make_pooling.py."""

import json
import re
from pathlib import Path

from tests.support.byte_tokenizer import END, PAD, START, VOCAB_SIZE, framing, write_tokenizer
from tests.support.checkpoints import (
    MODELS,
    Tensors,
    bert,
    write_json,
    write_pooling,
    write_weights,
)

MOODS = {"0": "sad", "1": "calm", "2": "glad"}
# Two tokens of the byte tokenizer stand for yes and no.
ANSWER = {"true_token_id": VOCAB_SIZE - 1, "false_token_id": 77}
PAIR_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'query' %}Q: {% elif message.role == 'document' %}D: {% endif %}"
    "{{ message.content }}\n{% endfor %}<|start|>So?"
)


def renamed(tensors, *rules):
    for name in list(tensors):
        new = name
        for pattern, replacement in rules:
            new = re.sub(pattern, replacement, new)
        tensors[new] = tensors.pop(name)


def without(tensors, pattern):
    for name in [name for name in tensors if re.search(pattern, name)]:
        del tensors[name]


def under_classifier(tensors, prefix, dense, output, labels):
    hidden = len(tensors["embeddings.LayerNorm.weight"])
    without(tensors, "pooler")
    renamed(tensors, ("^", f"{prefix}."))
    tensors.linear(dense, hidden, hidden, bias=True)
    tensors.linear(output, labels, hidden, bias=True, gain=3)


def roberta(tensors):
    config = bert(tensors)
    name = "embeddings.token_type_embeddings.weight"
    tensors[name] = tensors[name][:1]
    names = {"architectures": ["RobertaModel"], "model_type": "roberta"}
    return config | names | {"type_vocab_size": 1, "pad_token_id": PAD}


def xlm_roberta_rerank(tensors):
    config = roberta(tensors)
    under_classifier(tensors, "roberta", "classifier.dense", "classifier.out_proj", 1)
    names = {"architectures": ["XLMRobertaForSequenceClassification"], "model_type": "xlm-roberta"}
    return config | names | {"id2label": {"0": "LABEL_0"}}


def mpnet(tensors):
    config = bert(tensors)
    without(tensors, "token_type")
    renamed(
        tensors,
        (r"attention\.self\.(.)[a-z]+", r"attention.attn.\1"),
        (r"attention\.output\.dense", "attention.attn.o"),
        (r"attention\.output", "attention"),
    )
    tensors.random("encoder.relative_attention_bias.weight", 32, 4, std=1)
    return config | {"architectures": ["MPNetModel"], "model_type": "mpnet"}


def distilbert_classify(tensors):
    config = bert(tensors)
    without(tensors, "token_type|position_ids")
    renamed(
        tensors,
        ("^encoder", "transformer"),
        (r"self\.(.)[a-z]+", r"\1_lin"),
        (r"attention\.output\.dense", "attention.out_lin"),
        (r"attention\.output\.LayerNorm", "sa_layer_norm"),
        (r"intermediate\.dense", "ffn.lin1"),
        (r"output\.dense", "ffn.lin2"),
        (r"output\.LayerNorm", "output_layer_norm"),
    )
    under_classifier(tensors, "distilbert", "pre_classifier", "classifier", len(MOODS))
    return {
        "architectures": ["DistilBertForSequenceClassification"],
        "model_type": "distilbert",
        "vocab_size": VOCAB_SIZE,
        "dim": config["hidden_size"],
        "hidden_dim": config["intermediate_size"],
        "n_layers": config["num_hidden_layers"],
        "n_heads": config["num_attention_heads"],
        "max_position_embeddings": config["max_position_embeddings"],
        "id2label": MOODS,
    }


def qwen3_embed(tensors):
    """As Qwen3-Embedding is stored: a language model by name, with the bare decoder's tensors."""
    config = MODELS["qwen3"](tensors)
    renamed(tensors, (r"^model\.", ""))
    return config


def decoder_classifier(tensors, family, stem, **settings):
    config = MODELS[family](tensors) | settings
    without(tensors, "lm_head")
    hidden = config.get("hidden_size") or config["n_embd"]
    tensors.linear("score", len(config["id2label"]), hidden)
    return config | {"architectures": [f"{stem}ForSequenceClassification"]}


POOLING_MODELS = {
    "roberta": roberta,
    "xlm-roberta-rerank": xlm_roberta_rerank,
    "mpnet": mpnet,
    "distilbert-classify": distilbert_classify,
    "qwen3-embed": qwen3_embed,
    "llama-embed": MODELS["llama"],  # it generates too
    "qwen3-rerank": MODELS["qwen3"],  # and so does this
    "qwen2-rerank": lambda tensors: decoder_classifier(
        tensors, "qwen2", "Qwen2", id2label={"0": "LABEL_0"}
    ),
    "gpt2-classify": lambda tensors: decoder_classifier(
        tensors,
        "gpt2",
        "GPT2",
        id2label=MOODS,
        problem_type="multi_label_classification",
        pad_token_id=END,
    ),
}
POOLING = {"roberta": "cls", "mpnet": "mean", "qwen3-embed": "lasttoken", "llama-embed": "mean"}


def job_of(name):
    return next((job for job in ("rerank", "classify") if name.endswith(job)), "embed")


def amend(path, **keys):
    write_json(path, (json.loads(path.read_bytes()) if path.exists() else {}) | keys)


def write_pooling_checkpoint(name, folder):
    folder, tensors = Path(folder), Tensors(seed=name)
    write_json(folder / "config.json", POOLING_MODELS[name](tensors))
    write_weights(tensors, folder, "float32", 1)
    write_tokenizer(folder, "t5")  # an end token after each text, and no chat template
    amend(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    if name == "mpnet":  # whose padding is always token 1, which the others start with
        frame = framing([(END, 0), ("A", 0), (END, 0)], [])
        amend(folder / "tokenizer.json", post_processor=frame)
    elif "bert" in name:
        frame = framing([(START, 0), ("A", 0), (END, 0)], [(END, 0), ("B", 0), (END, 0)])
        amend(folder / "tokenizer.json", post_processor=frame)
    if name in POOLING:
        write_pooling(folder, "", normalize=name in ("mpnet", "qwen3-embed"))
        pooling = {"pooling_mode": POOLING[name], "embedding_dimension": 0}
        write_json(folder / "1_Pooling/config.json", pooling)
        write_json(folder / "config_sentence_transformers.json", {"prompts": {"query": "Ask: "}})
    if name.endswith("-rerank") and "bert" not in name:
        (folder / "chat_template.jinja").write_text(PAIR_TEMPLATE)
    if name == "qwen3-rerank":
        write_answer_files(folder)
    return folder


def write_answer_files(folder):
    home = "sentence_transformers"
    modules = [
        ("", f"{home}.base.modules.transformer.Transformer"),
        ("1_LogitScore", f"{home}.cross_encoder.modules.logit_score.LogitScore"),
    ]
    listed = [
        {"idx": at, "name": str(at), "path": path, "type": kind}
        for at, (path, kind) in enumerate(modules)
    ]
    write_json(folder / "modules.json", listed)
    write_json(folder / "1_LogitScore/config.json", ANSWER)
    text = {"method": "forward", "method_output_name": "logits"}
    write_json(
        folder / "sentence_bert_config.json",
        {
            "transformer_task": "text-generation",
            "modality_config": {"text": text, "message": text | {"format": "flat"}},
            "module_output_name": "causal_logits",
        },
    )
    prompts = {"prompts": {"query": "Judge."}, "default_prompt_name": "query"}
    write_json(
        folder / "config_sentence_transformers.json", {"model_type": "CrossEncoder"} | prompts
    )
