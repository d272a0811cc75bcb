"""What this CPU allows at a weight width: each step is bound by bytes or by operations."""

import json
import subprocess
import tempfile
from pathlib import Path

from benchmarks.workloads import Workload

# The fewest bits that we read for a weight, by its nominal width. Scales are left out.
_STORED_BITS = {16: 12, 8: 8, 4: 4}
_MOST_READ = 2**29  # bytes: far more than any cache holds


class Ceiling:
    """For a Llama-like model with `width`-bit weights and a 16-bit KV cache."""

    def __init__(self, model_config: dict, width: int, threads: int, avx2: bool) -> None:
        hidden, layers = model_config["hidden_size"], model_config["num_hidden_layers"]
        heads, kv_heads = model_config["num_attention_heads"], model_config["num_key_value_heads"]
        head_dim = model_config.get("head_dim") or hidden // heads
        attention = 2 * (heads + kv_heads) * head_dim * hidden
        self._body = layers * (attention + 3 * hidden * model_config["intermediate_size"])
        self._head = hidden * model_config["vocab_size"]
        self._weight_bytes = (self._body + self._head) * _STORED_BITS[width] // 8
        self._cached_bytes = layers * kv_heads * head_dim * 4  # a token
        self._attend_operations = layers * heads * head_dim * 4  # a query and a key
        self.limits = measure_limits(threads, min(self._weight_bytes, _MOST_READ), avx2)
        self._float_peak = max(self.limits["fp32"], self.limits["bf16"])
        self._matmul_peak = self._float_peak if width == 16 else self.limits["int8"]

    def tokens_per_s(self, work: Workload) -> float | None:
        if work.phase == "prefill":
            tokens, context = work.batch * work.prompt_len, work.prompt_len / 2
            cached = 0
        elif work.phase == "decode":
            tokens, context = work.batch, work.prompt_len + work.new_tokens / 2
            cached = tokens * context
        else:
            return None
        reading = (self._weight_bytes + cached * self._cached_bytes) / self.limits["bytes"]
        multiplying = 2 * (tokens * self._body + work.batch * self._head) / self._matmul_peak
        attending = tokens * context * self._attend_operations / self._float_peak
        return tokens / max(reading, multiplying + attending)


def measure_limits(threads: int, size: int, avx2: bool) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "ceilings"), Path(__file__).with_suffix(".cc")
        target = "-march=haswell" if avx2 else "-march=native"
        subprocess.run(["c++", "-O2", target, "-pthread", source, "-o", program], check=True)
        return json.loads(subprocess.check_output([program, str(threads), str(size)]))
