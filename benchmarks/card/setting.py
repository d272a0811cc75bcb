"""What both runners are given: the model, the limits, the cache and the host's speed."""

from typing import NamedTuple

import numpy as np

LAYERS, HIDDEN, MLP_WIDTH, VOCABULARY = 32, 4096, 14336, 128256
HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
LLAMA_3_1_8B = {
    "model_type": "llama",
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "intermediate_size": MLP_WIDTH,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 131072,
}
MAX_MODEL_LEN, MAX_NUM_SEQS, CACHE_TOKENS = 32768, 128, 3500 * 128


class Row(NamedTuple):
    """One request's part in a step. A decode row has one token."""

    tokens: int
    cached: int


class HostWork(NamedTuple):
    """Assumed seconds of a step's work on the host, beside its launches and copies."""

    step: float
    row: float
    prompt_token: float  # of a request that joins

    def seconds(self, rows, prompt_tokens=0):
        """[3]. The optimistic host is twice as fast, and the pessimistic one half as fast."""
        central = self.step + rows * self.row + prompt_tokens * self.prompt_token
        return central * np.array([1, 0.5, 2])


# Each runner pays for what runs in the process that feeds the card, at the rates that
# benchmarks.host_overhead measures. Overlap hides our share and not FastDeploy's, so a high figure
# for FastDeploy would flatter us. It gets the rate of our fastest path (`cpu`), and its scheduler,
# which has a process of its own, is free. We pay the bucketed path's rate, and for our scheduler a
# guess of 3 us a row and 0.1 us a prompt token.
FASTDEPLOY_HOST = HostWork(0.07e-3, 0.7e-6, 0)
OUR_HOST = HostWork(0.7e-3, 0.8e-6 + 3e-6, 0.1e-6)
