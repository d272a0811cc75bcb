"""Tiny checkpoints of Mixtral, GLM-4.5, DeepSeek and gpt-oss, laid out as the released ones are.

After a change here, remake tests/oracle/moe.json.
"""

from functools import partial

import numpy as np

from tests.support.byte_tokenizer import write_tokenizer
from tests.support.checkpoints import Tensors, decoder, write_json, write_weights


def layers_of(config):
    return [f"model.layers.{index}" for index in range(config["num_hidden_layers"])]


def remove(tensors, prefix):
    for name in [name for name in tensors if name.startswith(prefix)]:
        del tensors[name]


def mixtral(tensors):
    config = decoder(
        tensors,
        "MixtralForCausalLM",
        "mixtral",
        intermediate_size=37,
        num_local_experts=5,
        sliding_window=40,
    )
    for layer in layers_of(config):
        remove(tensors, f"{layer}.mlp")
        tensors.linear(f"{layer}.block_sparse_moe.gate", 5, 72, gain=1.5)
        for index in range(5):
            for part, shape in (("w1", (37, 72)), ("w2", (72, 37)), ("w3", (37, 72))):
                tensors.linear(f"{layer}.block_sparse_moe.experts.{index}.{part}", *shape)
    return config


def deepseek_moe(tensors, architecture, model_type, **settings):
    common = {"num_hidden_layers": 3, "moe_intermediate_size": 29, "n_routed_experts": 12}
    # `decoder` would make Qwen's experts for a model_type that ends in "moe".
    config = decoder(tensors, architecture, "", first_k_dense_replace=1, **common, **settings)
    for layer in layers_of(config)[1:]:
        remove(tensors, f"{layer}.mlp")
        tensors.linear(f"{layer}.mlp.gate", 12, 72, gain=1.5)
        if model_type != "deepseek_v2":
            tensors.random(f"{layer}.mlp.gate.e_score_correction_bias", 12, std=0.1, mean=-0.75)
        for index in range(12):
            tensors.gated_mlp(f"{layer}.mlp.experts.{index}", 72, 29)
        tensors.gated_mlp(f"{layer}.mlp.shared_experts", 72, 29 * config["n_shared_experts"])
    if config.get("num_nextn_predict_layers"):
        tensors.linear("model.layers.3.eh_proj", 72, 144)
        tensors.norm("model.layers.3.shared_head.norm", 72)
    return config | {"model_type": model_type}


def glm4_moe(tensors):
    config = deepseek_moe(
        tensors,
        "Glm4MoeForCausalLM",
        "glm4_moe",
        head_dim=20,
        attention_bias=True,
        use_qk_norm=True,
        n_shared_experts=1,
        num_experts_per_tok=2,
        routed_scaling_factor=0.8,
        num_nextn_predict_layers=1,
    )
    remove(tensors, "model.mtp")
    for layer in layers_of(config):
        del tensors[f"{layer}.self_attn.o_proj.bias"]
        tensors.norm(f"{layer}.self_attn.q_norm", 20, mean=1.6)
        tensors.norm(f"{layer}.self_attn.k_norm", 20)
    return config


def deepseek(tensors, architecture, model_type, **settings):
    heads, latent, plain, rotated, value = 4, 26, 14, 8, 10
    config = deepseek_moe(
        tensors,
        architecture,
        model_type,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        kv_lora_rank=latent,
        qk_nope_head_dim=plain,
        qk_rope_head_dim=rotated,
        v_head_dim=value,
        rms_norm_eps=0.01,  # large enough to show in the norms that must not take it
        rope_theta=1000.0,
        rope_scaling={
            "type": "yarn",
            "factor": 4.0,
            "mscale": 0.707,
            "mscale_all_dim": 0.707,
            "original_max_position_embeddings": 256,
        },
        num_experts_per_tok=3,
        n_group=4,
        topk_group=2,
        **settings,
    )
    remove(tensors, "model.mtp")
    rank = config["q_lora_rank"]
    for name in (f"{layer}.self_attn" for layer in layers_of(config)):
        remove(tensors, name)
        if rank:
            tensors.linear(f"{name}.q_a_proj", rank, 72)
            tensors.norm(f"{name}.q_a_layernorm", rank)
        query = f"{name}.q_b_proj" if rank else f"{name}.q_proj"
        tensors.linear(query, heads * (plain + rotated), rank or 72, gain=1.3)
        tensors.linear(f"{name}.kv_a_proj_with_mqa", latent + rotated, 72)
        tensors.norm(f"{name}.kv_a_layernorm", latent)
        tensors.linear(f"{name}.kv_b_proj", heads * (plain + value), latent)
        tensors.linear(f"{name}.o_proj", 72, heads * value, gain=0.7)
    return config


def gpt_oss(tensors, hidden=72, width=37):
    config = decoder(
        tensors,
        "GptOssForCausalLM",
        "gpt_oss",
        head_dim=16,
        attention_bias=True,
        hidden_size=hidden,
        intermediate_size=width,
        num_local_experts=8,
        num_experts_per_tok=2,
        sliding_window=24,
        swiglu_limit=1.5,  # low enough to bite
        max_position_embeddings=131072,
    )
    for layer in layers_of(config):
        remove(tensors, f"{layer}.mlp")
        tensors.random(f"{layer}.self_attn.sinks", 6, std=1, mean=1)
        tensors.linear(f"{layer}.mlp.router", 8, hidden, bias=True, gain=1.5)
        shapes = {"gate_up_proj": (hidden, 2 * width), "down_proj": (width, hidden)}
        for name, (inputs, outputs) in shapes.items():
            stack = f"{layer}.mlp.experts.{name}"
            tensors.random(stack, 8, inputs, outputs, std=1 / np.sqrt(hidden))
            tensors.random(f"{stack}_bias", 8, outputs, std=0.15)
    return config


MOE = {
    "mixtral": mixtral,
    "glm4_moe": glm4_moe,
    "deepseek_v2": partial(
        deepseek,
        architecture="DeepseekV2ForCausalLM",
        model_type="deepseek_v2",
        q_lora_rank=None,
        n_shared_experts=2,
        topk_method="group_limited_greedy",
        routed_scaling_factor=1.5,
    ),
    "deepseek_v3": partial(
        deepseek,
        architecture="DeepseekV3ForCausalLM",
        model_type="deepseek_v3",
        q_lora_rank=34,
        n_shared_experts=1,
        routed_scaling_factor=1.25,
        num_nextn_predict_layers=1,
    ),
    "gpt_oss": gpt_oss,
}


def write_moe(name, folder):
    tensors = Tensors(seed=name)
    write_json(folder / "config.json", MOE[name](tensors))
    write_weights(tensors, folder, "float32", shards=1)
    write_tokenizer(folder, "llama")
    return folder
