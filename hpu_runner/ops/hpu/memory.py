"""How much of the card's memory the largest step needs. An estimate, from the ops' sizes."""

from __future__ import annotations

from dataclasses import dataclass

from hpu_runner.forward_meta.buckets.plan import (
    most_decode_rows,
    widest_decode_strip,
    widest_prefill_strip,
)
from hpu_runner.forward_meta.shapes import Limits
from hpu_runner.ops.specs import AttendSpec, Span

# The plugin compiles for Gaudi 2 alone, and Paddle has no call that asks it for the card's size.
GAUDI2_MEMORY = 96 << 30
# The recipes' workspace, which Paddle does not see, gets this share. FastDeploy allows the same.
WORKSPACE_SHARE = 1 / 128


@dataclass
class StepMemory:
    """A step's memory. Each figure is the most bytes that any op made so far needs at once."""

    limits: Limits
    activations: int = 0
    attention: int = 0
    logits: int = 0
    copies: int = 1  # under data parallelism the experts see the tokens of this many ranks

    @property
    def total(self) -> int:
        return self.copies * self.activations + self.attention + self.logits

    def note_width(self, width: int) -> None:
        """An op has this many values for each token: about four float32 copies are alive."""
        tokens = self.limits.max_num_batched_tokens + most_decode_rows(self.limits)
        self.activations = max(self.activations, tokens * width * 4 * 4)

    def note_vocabulary(self, size: int) -> None:
        """The sampler holds up to eight float32 arrays like the logits."""
        self.logits = max(self.logits, self.limits.max_output_rows * size * 4 * 8)

    def note_attention(self, spec: AttendSpec, *, fused: bool) -> None:
        """Count an attention op. If `fused`, it holds no scores unless it has a position bias."""
        plain = not fused or spec.position_bias is not None
        limits = self.limits
        tokens, rows = limits.max_num_batched_tokens, most_decode_rows(limits)
        prefill_keys = widest_prefill_strip(limits, tokens) * limits.block_size
        decode_keys = widest_decode_strip(limits, rows) * limits.block_size
        # Keys and values of a strip are gathered, then laid out by head.
        gathered = max(prefill_keys, decode_keys) * spec.num_kv_heads * spec.head_dim * 2 * 2 * 2
        pairs = tokens * prefill_keys
        if plain or spec.span is Span.SOURCE:
            pairs += rows * decode_keys
        # A mask, or in plain attention a float32 bias, scores and weights for each head.
        per_pair = 5 * 4 * spec.num_heads if plain else 3 * 2
        self.attention = max(self.attention, gathered + pairs * per_pair)
        self.note_width((spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim)
