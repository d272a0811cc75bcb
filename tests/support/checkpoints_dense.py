"""Tiny checkpoints of Llama's dense relatives. After a change, run `tests.oracle.make_dense`."""

from functools import partial

import numpy as np

from tests.support.byte_tokenizer import END
from tests.support.checkpoints import Tensors, decoder, write_json, write_weights

PHI3_SHORT = 48  # the most positions at which its longrope takes the short factors


def fuse(tensors, parts, fused):
    """Join each set of projections called `parts` along their outputs."""
    for name in [name for name in tensors if f".{parts[0]}." in name]:
        joined = [tensors.pop(name.replace(parts[0], part)) for part in parts]
        tensors[name.replace(parts[0], fused)] = np.concatenate(joined)


def phi3(tensors):
    config = decoder(
        tensors,
        "Phi3ForCausalLM",
        "phi3",
        hidden_size=96,
        partial_rotary_factor=0.75,
        sliding_window=27,
        original_max_position_embeddings=PHI3_SHORT,
        rope_scaling={
            "type": "longrope",
            "short_factor": [1.0, 1.1, 1.3, 1.5, 2.0, 2.5],
            "long_factor": [1.2, 2.0, 4.5, 9.0, 16.0, 21.0],
        },
    )
    fuse(tensors, ("q_proj", "k_proj", "v_proj"), "qkv_proj")
    fuse(tensors, ("gate_proj", "up_proj"), "gate_up_proj")
    return config


def gemma(tensors, architecture, model_type, num_hidden_layers=3, **settings):
    config = decoder(
        tensors,
        architecture,
        model_type,
        hidden_size=48,
        num_hidden_layers=num_hidden_layers,
        head_dim=14,
        query_pre_attn_scalar=11,
        sliding_window=19,
        tie_word_embeddings=True,
        **settings,
    )
    for index in range(num_hidden_layers):
        for name in ("pre_feedforward", "post_feedforward"):
            tensors.norm(f"model.layers.{index}.{name}_layernorm", 48)
        if model_type != "gemma2":
            tensors.norm(f"model.layers.{index}.self_attn.q_norm", 14, mean=1.3)
            tensors.norm(f"model.layers.{index}.self_attn.k_norm", 14)
    for name in tensors:
        if name.endswith("norm.weight"):
            tensors[name] -= 1
    return config


def gemma3(tensors):
    """With a vision tower beside it, and named as the released ones are."""
    scaling = {"rope_type": "linear", "factor": 8.0}
    text = gemma(tensors, None, "gemma3_text", sliding_window_pattern=2, rope_scaling=scaling)
    for name in list(tensors):
        tensors[f"language_model.{name}"] = tensors.pop(name)
    tensors.norm("vision_tower.vision_model.post_layernorm", 8, bias=True)
    tensors.norm("multi_modal_projector.mm_soft_emb_norm", 8)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    return {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "eos_token_id": [END],
        "text_config": text | {"architectures": None, "rope_local_base_freq": 300.0},
        "vision_config": vision | {"num_hidden_layers": 1, "model_type": "siglip_vision_model"},
    }


def family(architecture, model_type, **settings):
    return partial(decoder, architecture=architecture, model_type=model_type, **settings)


DENSE = {
    "mistral": family("MistralForCausalLM", "mistral", head_dim=16, sliding_window=21),
    "qwen2-window": family(
        "Qwen2ForCausalLM", "qwen2", use_sliding_window=True, sliding_window=32, max_window_layers=1
    ),
    "phi3": phi3,
    "granite": family(
        "GraniteForCausalLM",
        "granite",
        rms_norm_eps=0.05,  # large enough to show
        embedding_multiplier=1.5,
        attention_multiplier=0.21,
        residual_multiplier=0.6,
        logits_scaling=1.3,
    ),
    "smollm3": family(
        "SmolLM3ForCausalLM", "smollm3", no_rope_layers=[1, 0], tie_word_embeddings=True
    ),
    "gemma2": partial(
        gemma,
        architecture="Gemma2ForCausalLM",
        model_type="gemma2",
        attn_logit_softcapping=3.0,
        final_logit_softcapping=12.0,
    ),
    "gemma3": gemma3,
}


def write_dense(name, folder, **config):
    tensors = Tensors(seed=name)
    write_json(folder / "config.json", DENSE[name](tensors, **config))
    write_weights(tensors, folder, "float32", shards=1)
    return folder
