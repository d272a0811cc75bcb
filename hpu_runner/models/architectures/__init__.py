"""A file per architecture: its config, and which tensors make which op. None imports Paddle."""

from __future__ import annotations

from typing import Any

from hpu_runner.models.architectures.base import Architecture
from hpu_runner.models.architectures.bert import Bert
from hpu_runner.models.architectures.deepseek import DeepseekV2, DeepseekV3
from hpu_runner.models.architectures.distilbert import Distilbert
from hpu_runner.models.architectures.ernie4_5 import Ernie
from hpu_runner.models.architectures.ernie4_5_moe import ErnieMoe
from hpu_runner.models.architectures.gemma2 import Gemma2
from hpu_runner.models.architectures.gemma3 import Gemma3
from hpu_runner.models.architectures.glm4_moe import Glm4Moe
from hpu_runner.models.architectures.gpt2 import Gpt2
from hpu_runner.models.architectures.gpt_oss import GptOss
from hpu_runner.models.architectures.granite import Granite
from hpu_runner.models.architectures.llama import Llama
from hpu_runner.models.architectures.mistral import Mistral
from hpu_runner.models.architectures.mixtral import Mixtral
from hpu_runner.models.architectures.mpnet import Mpnet
from hpu_runner.models.architectures.phi3 import Phi3
from hpu_runner.models.architectures.qwen2 import Qwen2
from hpu_runner.models.architectures.qwen3 import Qwen3
from hpu_runner.models.architectures.qwen3_moe import Qwen3Moe
from hpu_runner.models.architectures.roberta import Roberta
from hpu_runner.models.architectures.smollm3 import SmolLm3
from hpu_runner.models.architectures.t5 import T5

BY_MODEL_TYPE: dict[str, type[Architecture[Any]]] = {
    "llama": Llama,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "ernie4_5": Ernie,
    "ernie4_5_moe": ErnieMoe,
    "mistral": Mistral,
    "ministral": Mistral,
    "phi3": Phi3,
    "granite": Granite,
    "smollm3": SmolLm3,
    "gemma2": Gemma2,
    "gemma3": Gemma3,
    "gemma3_text": Gemma3,
    "mixtral": Mixtral,
    "glm4_moe": Glm4Moe,
    "deepseek_v2": DeepseekV2,
    "deepseek_v3": DeepseekV3,
    "kimi_k2": DeepseekV3,
    "gpt_oss": GptOss,
    "gpt2": Gpt2,
    "bert": Bert,
    "roberta": Roberta,
    "xlm-roberta": Roberta,
    "mpnet": Mpnet,
    "distilbert": Distilbert,
    "t5": T5,
}
