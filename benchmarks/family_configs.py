"""Each family at about 200 MB in bfloat16, in the proportions of a released model."""


def _config(model_type, hidden, width, layers, heads, kv_heads, **more):
    return {
        "model_type": model_type,
        "vocab_size": 32_000,
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        **more,
    }


WINDOW = 256  # half of the prompt, so that it takes effect
_LONGROPE = {"type": "longrope", "short_factor": [1] * 48, "long_factor": [2] * 48}

FAMILIES = {
    "llama": _config("llama", 1024, 3584, 6, 8, 2),  # Llama 3.1 8B
    "mistral": _config("mistral", 1024, 3584, 6, 8, 2, sliding_window=WINDOW),  # 7B
    "phi3": _config(  # Phi-4-mini
        "phi3", 768, 2048, 12, 6, 2, partial_rotary_factor=0.75, rope_scaling=_LONGROPE
    ),
    "granite": _config(  # 3.3 8B
        "granite", 1024, 3200, 6, 8, 2,
        embedding_multiplier=12, attention_multiplier=2**-7, residual_multiplier=0.22,
        logits_scaling=16,
    ),
    "smollm3": _config("smollm3", 512, 2752, 16, 4, 1),  # 3B
    "gemma2": _config("gemma2", 896, 3584, 6, 4, 2, sliding_window=WINDOW),  # 9B
    "gemma3": _config("gemma3_text", 960, 3840, 6, 4, 2, sliding_window=WINDOW),  # 12B
    "ernie4_5": _config("ernie4_5", 1024, 3072, 6, 16, 2),  # 0.3B
    "ernie4_5_moe": _config(  # 21B-A3B
        "ernie4_5_moe", 640, 3072, 3, 5, 1, moe_num_experts=64, moe_k=6, moe_intermediate_size=384
    ),
    "mixtral": _config("mixtral", 1024, 3584, 1, 8, 2),  # 8x7B
    "glm4_moe": _config(  # 4.5-Air
        "glm4_moe", 1024, 2736, 2, 24, 2,
        head_dim=128, attention_bias=True, n_routed_experts=64, moe_intermediate_size=352,
    ),
    "deepseek_v2": _config(  # Lite
        "deepseek_v2", 768, 4096, 2, 6, 6, q_lora_rank=None, first_k_dense_replace=1,
        n_routed_experts=64, num_experts_per_tok=6, moe_intermediate_size=528,
    ),
    "deepseek_v3": _config(
        "deepseek_v3", 896, 2304, 2, 16, 16, q_lora_rank=192, first_k_dense_replace=1,
        n_routed_experts=128, moe_intermediate_size=256,
    ),
    "gpt_oss": _config(  # 20b
        "gpt_oss", 720, 720, 2, 16, 2, num_local_experts=32, max_position_embeddings=131072
    ),
}  # fmt: skip
