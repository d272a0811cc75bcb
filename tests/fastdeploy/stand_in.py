"""The parts of FastDeploy that the adapter reads. real_parts.py checks their fields."""

import logging
from dataclasses import dataclass, field, make_dataclass
from enum import Enum
from types import SimpleNamespace

ENVS = {"FD_LOG_DIR": "log"}
CONFIG = {
    "model_config": {
        "model": None,
        "max_model_len": 128,
        "enable_mm": False,
        "runner_type": "generate",
        "quantization": None,
        "quantization_config": None,
        "logprobs_mode": "raw_logprobs",
        "think_end_id": -1,
        "enable_entropy": False,
        "lm_head_fp32": False,
    },
    "cache_config": {
        "block_size": 8,
        "enc_dec_block_num": 2,
        "gpu_memory_utilization": 0.9,
        "enable_prefix_caching": True,
        "swap_space": None,
        "kvcache_storage_backend": None,
    },
    "scheduler_config": {
        "max_num_seqs": 4,
        "max_num_batched_tokens": 32,
        "splitwise_role": "mixed",
    },
    "parallel_config": {
        "tensor_parallel_size": 1,
        "tensor_parallel_rank": 0,
        "data_parallel_size": 1,
        "use_ep": False,
        "device_ids": "0",
        "local_engine_worker_queue_port": 8002,
    },
    "structured_outputs_config": {"reasoning_parser": None, "logits_processors": None},
    "speculative_config": {"method": None, "num_speculative_tokens": 1},
    "early_stop_config": {"enable_early_stop": False},
    "plas_attention_config": {"plas_encoder_top_k_left": None, "plas_decoder_top_k_left": None},
    "load_config": {"dynamic_load_weight": False},
    "eplb_config": {"enable_eplb": False},
    "routing_replay_config": {"enable_routing_replay": False},
}
# As FastDeploy's text processor leaves them for a greedy request.
OPTIONS = {
    "n": 1,
    "logprobs": None,
    "prompt_logprobs": None,
    "reasoning_max_tokens": None,
    "max_tokens": 12,
    "min_tokens": 1,
    "temperature": 1.0,
    "top_p": 1e-5,
    "top_k": 0,
    "min_p": 0.0,
    "seed": 7,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "stop_token_ids": None,
    "bad_words_token_ids": None,
    "logits_processors_args": None,
}
HTTP_FIELDS = dict.fromkeys(
    (
        "response_format",
        "logits_processors_args",
        "temperature",
        "tools",
        "logprobs",
        "top_logprobs",
    )
)


def sampling_params(**options):
    """An option that `OPTIONS` lacks is one of a later version's, and off by default."""
    defaults = dict.fromkeys(options, 0) | OPTIONS
    return make_dataclass("Options", [(key, object, x) for key, x in defaults.items()])(**options)


def modules():
    return {
        "fastdeploy": SimpleNamespace(envs=SimpleNamespace(**ENVS)),
        "fastdeploy.utils": SimpleNamespace(get_logger=lambda name, file: logging.getLogger(name)),
    }


def fd_config(model, **changes):
    changes["model"] = str(model)
    assert set(changes) <= {key for values in CONFIG.values() for key in values}
    parts = {
        part: SimpleNamespace(**{key: changes.get(key, value) for key, value in values.items()})
        for part, values in CONFIG.items()
    }
    return SimpleNamespace(**parts, nnode=1)


class RequestType(Enum):
    PREFILL = 0
    DECODE = 1
    PREEMPTED = 2
    EXTEND = 3


@dataclass
class Request:
    idx: int
    request_id: str
    prompt_token_ids: list
    block_tables: list
    eos_token_ids: list
    sampling_params: object
    prefill_start_index: int
    prefill_end_index: int
    output_token_ids: list = field(default_factory=list)
    task_type: RequestType = RequestType.PREFILL
    enable_thinking: bool = True

    def get(self, key, default_value=None):
        return getattr(self, key, getattr(self.sampling_params, key, default_value))


@dataclass
class ScheduledDecodeTask:
    idx: int
    request_id: str
    block_tables: list
    task_type: RequestType = RequestType.DECODE


@dataclass
class ScheduledPreemptTask:
    idx: int
    request_id: str
    task_type: RequestType = RequestType.PREEMPTED
