"""DeepSeek-V2 and V3, with R1 and Kimi-K2: DeepSeek's experts, and latent attention."""

from __future__ import annotations

from functools import cached_property
from typing import ClassVar, Literal

from hpu_runner.models.architectures.deepseek_moe import DeepseekMoe, DeepseekMoeConfig
from hpu_runner.models.architectures.llama import Biases
from hpu_runner.models.blocks import BlockSpec, PreNormBlock
from hpu_runner.models.model_config import Count, ModelConfig, NotImplementedFlag, Positive, Size
from hpu_runner.models.rotary import rotary_table
from hpu_runner.models.sharding import split_heads
from hpu_runner.ops.cache_layout import CacheLayout
from hpu_runner.ops.specs import LatentAttentionSpec, Projection, Rotary

_LATENT_EPS = 1e-6  # of the two norms within attention, whatever rms_norm_eps says


class DeepseekConfig(DeepseekMoeConfig):
    """The keys of config.json for DeepSeek's latent attention."""

    _nullable = (*DeepseekMoeConfig._nullable, "q_lora_rank")

    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 128
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 128
    rope_interleave: bool = True

    @property
    def head_size(self) -> int:
        """What the rotary tables turn."""
        return self.qk_rope_head_dim


class DeepseekV2Config(DeepseekConfig):
    """The keys of config.json for DeepSeek-V2."""

    first_k_dense_replace: Count = 0
    n_shared_experts: Count = 2
    scoring_func: Literal["softmax"] = "softmax"
    topk_method: Literal["greedy", "group_limited_greedy"] = "greedy"
    # transformers ignores this one, and the checkpoints' own code does not. None has it on.
    norm_topk_prob: NotImplementedFlag = False
    rope_interleave: Literal[True] = True


class DeepseekV3Config(DeepseekConfig):
    """The keys of config.json for DeepSeek-V3, R1 and Kimi-K2."""

    max_position_embeddings: Size = 4096
    first_k_dense_replace: Count = 3
    n_group: Size = 8
    topk_group: Size = 4
    routed_scaling_factor: Positive = 2.5
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"

    @property
    def biases(self) -> Biases:
        return Biases(self.attention_bias, self.attention_bias)


class DeepseekV2(DeepseekMoe[DeepseekConfig]):
    """DeepSeek-V2. It caches one latent a token, from which all heads' keys and values come."""

    names: ClassVar[tuple[str, ...]] = ("DeepseekV2ForCausalLM",)
    config_type: ClassVar[type[ModelConfig]] = DeepseekV2Config

    def cache_layout(self) -> CacheLayout:
        config = self.config
        return CacheLayout.latent(self.num_layers, config.kv_lora_rank + config.qk_rope_head_dim)

    def block(self, index: int) -> BlockSpec:
        layer = f"model.layers.{index}"
        return PreNormBlock(
            self.norm(f"{layer}.input_layernorm"),
            self.latent_attention(f"{layer}.self_attn", index),
            self.norm(f"{layer}.post_attention_layernorm"),
            *self.feed_forward(f"{layer}.mlp", index),
        )

    def latent_attention(self, name: str, index: int) -> LatentAttentionSpec:
        config, read, bias = self.config, self.read, self.config.attention_bias
        hidden, heads, rank = config.hidden_size, config.num_attention_heads, config.q_lora_rank
        latent, value = config.kv_lora_rank, config.v_head_dim
        query = config.qk_nope_head_dim + config.qk_rope_head_dim
        key_value = config.qk_nope_head_dim + value

        def own(size: int) -> slice:
            """This rank's heads, at `size` values each."""
            return split_heads(heads, heads, size, self.ranks.tensor).rows

        return LatentAttentionSpec(
            num_heads=heads // self.ranks.tensor.size,
            scale=query**-0.5 * config.rope.yarn_gain(config.rope.mscale_all_dim or 0) ** 2,
            cache_layer=index,
            query_down=read.linear(f"{name}.q_a_proj", rank, hidden, bias=bias) if rank else None,
            query_norm=read.norm(f"{name}.q_a_layernorm", rank, _LATENT_EPS) if rank else None,
            query=read.linear(
                f"{name}.q_b_proj" if rank else f"{name}.q_proj",
                heads * query,
                rank or hidden,
                rows=own(query),
            ),
            latent=read.linear(
                f"{name}.kv_a_proj_with_mqa", latent + config.qk_rope_head_dim, hidden, bias=bias
            ),
            latent_norm=read.norm(f"{name}.kv_a_layernorm", latent, _LATENT_EPS),
            key_value=Projection(
                read.floats(
                    f"{name}.kv_b_proj.weight", heads * key_value, latent, rows=own(key_value)
                )
            ),
            output=read.summed_linear(
                f"{name}.o_proj", hidden, heads * value, bias=bias, columns=own(value)
            ),
            rotary=self.rotary,
        )

    @cached_property
    def rotary(self) -> Rotary:
        config = self.config
        return rotary_table(
            config.rope, config.head_size, self.max_len, interleaved=config.rope_interleave
        )


class DeepseekV3(DeepseekV2):
    """DeepSeek-V3. Only its routing differs from V2, and its config says how."""

    names = ("DeepseekV3ForCausalLM",)
    config_type = DeepseekV3Config
