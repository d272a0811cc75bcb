"""ERNIE 4.5 as Paddle saves it and FastDeploy reads it: its config's defaults, and its tensors."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from hpu_runner.models.architectures.llama import LlamaConfig
from hpu_runner.models.files.tensor_files import Stored
from hpu_runner.models.tensor_layout import Place, TensorLayout, place_in_fused

# FastDeploy's defaults, where they are not those of transformers.
PADDLE_DEFAULTS: dict[str, Any] = {
    "head_dim": None,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
    "moe_num_shared_experts": 0,
    "moe_layer_start_index": 0,
    "moe_use_aux_free": False,
}


def is_paddle_config(values: Mapping[str, Any]) -> bool:
    """transformers writes `dtype` too, but never without its own version."""
    return "dtype" in values and not values.keys() & {"torch_dtype", "transformers_version"}


def ernie_layout(config: LlamaConfig, tensors: Mapping[str, Stored]) -> TensorLayout:
    """Paddle's layout or transformers', whichever the tensors have."""
    if "ernie.embed_tokens.weight" in tensors:
        return PaddleLayout(config, tensors, "ernie.")
    down = tensors.get("model.layers.0.mlp.down_proj.weight")
    hidden, width = config.hidden_size, config.intermediate_size
    if down and hidden != width and down.shape == (width, hidden):
        return PaddleLayout(config, tensors, "model.")
    return TensorLayout()


class PaddleLayout(TensorLayout):
    """Projections are [in, out], and may be fused: queries, keys and values, or gate and up."""

    def __init__(self, config: LlamaConfig, tensors: Mapping[str, Stored], root: str) -> None:
        self._config, self._tensors, self._root = config, tensors, root

    def place(self, name: str, outputs: int) -> Place:
        name = re.sub(r"^model\.", self._root, name)
        if name == "lm_head.weight":  # a tied one is a copy of the embedding, [V, H]
            stored = self._tensors.get(name)
            is_table = stored and stored.shape[:1] == (self._config.vocab_size,)
            return Place(name, transposed=not (is_table and self._config.tie_word_embeddings))
        place = (None if name in self._tensors else self._fused(name, outputs)) or Place(name)
        return place._replace(transposed=name.endswith(("_proj.weight", ".gate.weight")))

    def dtype(self, stored: str) -> str:
        return "BF16" if stored == "U16" else stored  # saved through NumPy, which has no bfloat16

    def _fused(self, name: str, outputs: int) -> Place | None:
        gate_up = dict.fromkeys(("gate_proj", "up_proj"), outputs)
        place = place_in_fused(name, "qkv_proj", self._config.qkv_sizes)
        return place or place_in_fused(name, "up_gate_proj", gate_up)  # the gate comes first
