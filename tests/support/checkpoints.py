"""Tiny seeded checkpoints of every architecture, laid out as real ones are.

Values come from a hash of the tensor's name, so no NumPy version changes them, and each is exact
in bfloat16 and float16. Sizes are awkward on purpose. After a change here, remake tests/oracle/.
"""

import hashlib
import json
import math
from functools import partial
from pathlib import Path

import numpy as np

from tests.support.byte_tokenizer import END, PAD, START, STOP, VOCAB_SIZE, write_tokenizer


class Tensors(dict):
    def __init__(self, seed):
        self.seed = seed

    def random(self, name, *shape, std, mean=0.0):
        stream = hashlib.shake_128(f"{self.seed}/{name}".encode()).digest(2 * math.prod(shape))
        reach = std * math.sqrt(3)
        values = mean + reach * (np.frombuffer(stream, "<u2") / 32768 - 1)
        step = 2.0 ** (math.frexp(abs(mean) + reach)[1] - 8)  # eight significant bits at most
        self[name] = (np.round(values / step) * step).astype(np.float32).reshape(shape)

    def linear(self, name, outputs, inputs, *, bias=False, gain=1.0):
        self.random(f"{name}.weight", outputs, inputs, std=gain / math.sqrt(inputs))
        if bias:
            self.random(f"{name}.bias", outputs, std=0.15)

    def norm(self, name, size, *, bias=False, mean=1.0):
        self.random(f"{name}.weight", size, std=0.2, mean=mean)
        if bias:
            self.random(f"{name}.bias", size, std=0.1)

    def last_norm(self, name, size, *, bias=False):
        """Mixed signs keep a tied head from just repeating its input token."""
        self.norm(name, size, bias=bias)
        self[f"{name}.weight"][::2] *= -1

    def gated_mlp(self, name, hidden, width, *, bias=False):
        self.linear(f"{name}.gate_proj", width, hidden, bias=bias)
        self.linear(f"{name}.up_proj", width, hidden, bias=bias)
        self.linear(f"{name}.down_proj", hidden, width, bias=bias)


def decoder(tensors, architecture, model_type, *, fused_experts=False, **settings):
    config = {
        "architectures": [architecture],
        "model_type": model_type,
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 72,
        "intermediate_size": 139,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "hidden_act": "silu",
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "pad_token_id": PAD,
        "bos_token_id": START,
        "eos_token_id": END,
        **settings,
    }
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    head_dim = config.get("head_dim", hidden // heads)
    kv_width = config["num_key_value_heads"] * head_dim
    output_bias = config.get("attention_bias") or config.get("use_bias")
    qkv_bias = output_bias or model_type == "qwen2"
    mlp_bias = config.get("mlp_bias") or config.get("use_bias")

    tensors.linear("model.embed_tokens", VOCAB_SIZE, hidden, gain=3)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        attention = f"{layer}.self_attn"
        tensors.norm(f"{layer}.input_layernorm", hidden)
        tensors.linear(f"{attention}.q_proj", heads * head_dim, hidden, bias=qkv_bias, gain=1.6)
        tensors.linear(f"{attention}.k_proj", kv_width, hidden, bias=qkv_bias)
        tensors.linear(f"{attention}.v_proj", kv_width, hidden, bias=qkv_bias)
        tensors.linear(f"{attention}.o_proj", hidden, heads * head_dim, bias=output_bias, gain=0.7)
        if model_type.startswith("qwen3"):
            tensors.norm(f"{attention}.q_norm", head_dim, mean=1.6)
            tensors.norm(f"{attention}.k_norm", head_dim)
        tensors.norm(f"{layer}.post_attention_layernorm", hidden)
        dense = config.get("mlp_only_layers", range(config.get("moe_layer_start_index", 0)))
        if model_type.endswith("moe") and index not in dense:
            experts(tensors, f"{layer}.mlp", config, fused_experts)
        else:
            tensors.gated_mlp(f"{layer}.mlp", hidden, config["intermediate_size"], bias=mlp_bias)
    tensors.last_norm("model.norm", hidden)
    if not config["tie_word_embeddings"]:
        tensors.linear("lm_head", VOCAB_SIZE, hidden, gain=3)
    if config.get("num_nextn_predict_layers"):
        tensors.norm("model.mtp_emb_norm.0", hidden)
        tensors.linear("model.mtp_linear_proj.0", hidden, 2 * hidden)
    return config


def experts(tensors, name, config, fused):
    hidden, width = config["hidden_size"], config["moe_intermediate_size"]
    count = config.get("num_experts") or config["moe_num_experts"]
    tensors.linear(f"{name}.gate", count, hidden, gain=1.5)
    if fused:
        tensors.random(f"{name}.experts.gate_up_proj", count, 2 * width, hidden, std=1 / 8)
        tensors.random(f"{name}.experts.down_proj", count, hidden, width, std=1 / 6)
    else:
        for index in range(count):
            tensors.gated_mlp(f"{name}.experts.{index}", hidden, width)
    if config["model_type"] == "ernie4_5_moe":
        tensors.random(f"{name}.moe_statics.e_score_correction_bias", 1, count, std=0.05)
        shared = width * config["moe_num_shared_experts"]
        tensors.gated_mlp(f"{name}.shared_experts", hidden, shared, bias=config["use_bias"])


def gpt2(tensors, *, prefix, **settings):
    hidden, positions, layers = 60, 512, 2
    inner = settings.get("n_inner", 4 * hidden)

    def conv1d(name, inputs, outputs, gain=1.0):
        tensors.random(f"{name}.weight", inputs, outputs, std=gain / math.sqrt(inputs))
        tensors.random(f"{name}.bias", outputs, std=0.1)

    tensors.linear(f"{prefix}wte", VOCAB_SIZE, hidden, gain=3)
    tensors.linear(f"{prefix}wpe", positions, hidden, gain=2)
    for index in range(layers):
        block = f"{prefix}h.{index}"
        tensors.norm(f"{block}.ln_1", hidden, bias=True)
        conv1d(f"{block}.attn.c_attn", hidden, 3 * hidden, gain=1.25)
        conv1d(f"{block}.attn.c_proj", hidden, hidden, gain=0.5)
        tensors[f"{block}.attn.bias"] = np.tri(8, dtype=np.float32)[None, None]
        tensors.norm(f"{block}.ln_2", hidden, bias=True)
        conv1d(f"{block}.mlp.c_fc", hidden, inner)
        conv1d(f"{block}.mlp.c_proj", inner, hidden, gain=0.6)
    tensors.last_norm(f"{prefix}ln_f", hidden, bias=True)
    if not settings.get("tie_word_embeddings", True):
        tensors.linear("lm_head", VOCAB_SIZE, hidden, gain=3)
    return {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        "vocab_size": VOCAB_SIZE,
        "n_embd": hidden,
        "n_head": 6,
        "n_layer": layers,
        "n_positions": positions,
        "bos_token_id": START,
        "eos_token_id": END,
        **settings,
    }


def bert(tensors, *, rerank=False):
    hidden, inner, positions, layers = 52, 107, 160, 2
    prefix = "bert." if rerank else ""
    for table, rows in (("word", VOCAB_SIZE), ("position", positions), ("token_type", 2)):
        tensors.linear(f"{prefix}embeddings.{table}_embeddings", rows, hidden, gain=2)
    tensors[f"{prefix}embeddings.position_ids"] = np.arange(positions, dtype=np.int64)[None]
    tensors.norm(f"{prefix}embeddings.LayerNorm", hidden, bias=True)
    for index in range(layers):
        layer = f"{prefix}encoder.layer.{index}"
        for part in ("self.query", "self.key", "self.value", "output.dense"):
            tensors.linear(f"{layer}.attention.{part}", hidden, hidden, bias=True, gain=1.2)
        tensors.norm(f"{layer}.attention.output.LayerNorm", hidden, bias=True)
        tensors.linear(f"{layer}.intermediate.dense", inner, hidden, bias=True)
        tensors.linear(f"{layer}.output.dense", hidden, inner, bias=True)
        tensors.norm(f"{layer}.output.LayerNorm", hidden, bias=True)
    tensors.linear(f"{prefix}pooler.dense", hidden, hidden, bias=True)
    if rerank:
        tensors.linear("classifier", 1, hidden, bias=True, gain=3)
    return {
        "architectures": ["BertForSequenceClassification" if rerank else "BertModel"],
        "model_type": "bert",
        "vocab_size": VOCAB_SIZE,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "max_position_embeddings": positions,
        **({"id2label": {"0": "LABEL_0"}} if rerank else {}),
    }


def t5(tensors, *, decoder_layers, **settings):
    hidden, inner, heads, head_dim, buckets = 44, 91, 4, 14, 16
    layers = {"encoder": 2, "decoder": decoder_layers}
    tied = settings.get("tie_word_embeddings", True)

    def attention(layer, kind):
        tensors.norm(f"{layer}.layer_norm", hidden)
        for part, gain in (("q", 0.55), ("k", 1), ("v", 1)):  # T5 does not scale its scores
            tensors.linear(f"{layer}.{kind}.{part}", heads * head_dim, hidden, gain=gain)
        tensors.linear(f"{layer}.{kind}.o", hidden, heads * head_dim, gain=0.45)

    tensors.random("shared.weight", VOCAB_SIZE, hidden, std=0.7)
    for stack, count in layers.items():
        bias = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        tensors.random(bias, buckets, heads, std=1)
        for index in range(count):
            layer = f"{stack}.block.{index}.layer"
            attention(f"{layer}.0", "SelfAttention")
            if stack == "decoder":
                attention(f"{layer}.1", "EncDecAttention")
            last = f"{layer}.{2 if stack == 'decoder' else 1}"
            tensors.norm(f"{last}.layer_norm", hidden)
            for part in ("wi_0", "wi_1") if "feed_forward_proj" in settings else ("wi",):
                tensors.linear(f"{last}.DenseReluDense.{part}", inner, hidden)
            tensors.linear(f"{last}.DenseReluDense.wo", hidden, inner, gain=1.5)
            # Rows that sum to nothing cancel ReLU's mean, which would favour a few tokens.
            down = tensors[f"{last}.DenseReluDense.wo.weight"]
            down[:, 1::2] = -down[:, :-1:2]
        tensors.last_norm(f"{stack}.final_layer_norm", hidden)
    if tied:  # spreads the logits, which T5 scales down
        tensors["decoder.final_layer_norm.weight"] *= 4
    else:
        tensors.linear("lm_head", VOCAB_SIZE, hidden, gain=3)
    return {
        "architectures": ["T5ForConditionalGeneration"],
        "model_type": "t5",
        "vocab_size": VOCAB_SIZE,
        "d_model": hidden,
        "d_ff": inner,
        "d_kv": head_dim,
        "num_heads": heads,
        "num_layers": layers["encoder"],
        "num_decoder_layers": layers["decoder"],
        "relative_attention_num_buckets": buckets,
        "relative_attention_max_distance": 24,
        "n_positions": 512,
        "pad_token_id": PAD,
        "decoder_start_token_id": PAD,
        "eos_token_id": END,
        **settings,
    }


def family(architecture, model_type):
    return partial(decoder, architecture=architecture, model_type=model_type)


llama = family("LlamaForCausalLM", "llama")
qwen3_moe = partial(
    family("Qwen3MoeForCausalLM", "qwen3_moe"), head_dim=10, moe_intermediate_size=37
)

MODELS = {
    "llama": llama,
    "llama3": partial(
        llama,
        hidden_size=40,
        num_attention_heads=4,
        head_dim=8,
        tie_word_embeddings=True,
        rope_theta=500000.0,
        rope_scaling={
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 8.0,
            "original_max_position_embeddings": 256,
        },
    ),
    "llama-biased": partial(
        llama,
        num_attention_heads=4,
        num_key_value_heads=4,
        attention_bias=True,
        mlp_bias=True,
        rope_scaling={"type": "linear", "factor": 2.5},
    ),
    "qwen2": partial(
        family("Qwen2ForCausalLM", "qwen2"),
        num_attention_heads=4,
        num_key_value_heads=1,
        use_sliding_window=False,
        sliding_window=16,
        rope_theta=1000.0,
        rope_scaling={"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256},
    ),
    "qwen3": partial(
        family("Qwen3ForCausalLM", "qwen3"),
        head_dim=22,
        tie_word_embeddings=True,
        rope_parameters={"rope_type": "default", "rope_theta": 1000000.0},
    ),
    "ernie4_5": partial(
        family("Ernie4_5ForCausalLM", "ernie4_5"),
        head_dim=20,
        use_bias=True,
        tie_word_embeddings=True,
    ),
    "qwen3_moe": partial(qwen3_moe, num_experts=8, num_experts_per_tok=2, norm_topk_prob=True),
    "qwen3_moe-fused": partial(
        qwen3_moe, fused_experts=True, num_experts=5, num_experts_per_tok=3, mlp_only_layers=[1]
    ),
    "ernie4_5_moe": partial(
        family("Ernie4_5_MoeForCausalLM", "ernie4_5_moe"),
        num_hidden_layers=3,
        tie_word_embeddings=True,
        use_bias=False,
        moe_intermediate_size=29,
        moe_num_experts=6,
        moe_k=2,
        moe_num_shared_experts=2,
        moe_layer_start_index=1,
        num_nextn_predict_layers=1,
    ),
    "gpt2": partial(gpt2, prefix="transformer."),
    "gpt2-untied": partial(
        gpt2,
        prefix="",
        n_inner=101,
        activation_function="relu",
        scale_attn_by_inverse_layer_idx=True,
        tie_word_embeddings=False,
    ),
    "bert": bert,  # mean pooling, scaled to unit length
    "bert-cls": bert,  # the first token's state as it is
    "bert-rerank": partial(bert, rerank=True),
    "t5": partial(t5, decoder_layers=2),
    "t5-gated": partial(
        t5, decoder_layers=3, feed_forward_proj="gated-gelu", tie_word_embeddings=False
    ),
}
DTYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
STORED_AS = {"llama3": "bfloat16", "ernie4_5_moe": "bfloat16", "llama-biased": "float16"}
SHARDS = {"llama3": 3, "qwen3_moe": 2}
POOLING = {"bert": ("mean_tokens", True), "bert-cls": ("cls_token", False)}
WITHOUT_TOKENIZER = {"llama-biased"}


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=1), encoding="utf-8")


def save_tensors(tensors, path, dtype):
    """By hand, because safetensors cannot write bfloat16 from NumPy alone."""
    header, data = {"__metadata__": {"format": "pt"}}, bytearray()
    for name, values in tensors.items():
        kind = "I64" if values.dtype.kind == "i" else DTYPES[dtype]
        if kind == "BF16":
            raw = (values.view(np.uint32) >> 16).astype("<u2").tobytes()
        else:
            raw = values.astype({"I64": "<i8", "F32": "<f4", "F16": "<f2"}[kind]).tobytes()
        offsets = [len(data), len(data) + len(raw)]
        header[name] = {"dtype": kind, "shape": values.shape, "data_offsets": offsets}
        data += raw
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def write_weights(tensors, folder, dtype, shards):
    if shards == 1:
        save_tensors(tensors, folder / "model.safetensors", dtype)
        return
    files = {
        name: f"model-{index % shards + 1:05}-of-{shards:05}.safetensors"
        for index, name in enumerate(tensors)
    }
    for file in set(files.values()):
        part = {name: values for name, values in tensors.items() if files[name] == file}
        save_tensors(part, folder / file, dtype)
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": files})


def write_pooling(folder, mode, normalize):
    paths = {"Transformer": "", "Pooling": "1_Pooling"}
    if normalize:
        paths["Normalize"] = "2_Normalize"
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (kind, path) in enumerate(paths.items())
    ]
    write_json(folder / "modules.json", modules)
    modes = ("cls_token", "mean_tokens", "max_tokens")
    write_json(folder / "1_Pooling/config.json", {f"pooling_mode_{m}": m == mode for m in modes})


def write_checkpoint(name, folder):
    """Write the checkpoint that `MODELS` calls `name` into `folder`, and return the folder."""
    folder = Path(folder)
    tensors = Tensors(seed=name)
    dtype = STORED_AS.get(name, "float32")
    config = {**MODELS[name](tensors), "torch_dtype": dtype}
    write_json(folder / "config.json", config)
    write_weights(tensors, folder, dtype, SHARDS.get(name, 1))
    if name == "llama":
        write_json(folder / "generation_config.json", {"eos_token_id": [END, STOP]})
    if name in POOLING:
        write_pooling(folder, *POOLING[name])
    if name not in WITHOUT_TOKENIZER:
        write_tokenizer(folder, config["model_type"])
    return folder
