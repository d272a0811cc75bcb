"""What the runner tells the profiler about a step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Final, Literal, NamedTuple

PREPARE: Final = "_prepare_inputs"
MODEL: Final = "Model"
REBUILD_PADDING: Final = "RebuildPadding"
COMPUTE_LOGITS: Final = "ComputeLogits"
SAMPLER: Final = "Sampler"
POST_PROCESS: Final = "PostProcessing"
STAGES: Final = (PREPARE, MODEL, REBUILD_PADDING, COMPUTE_LOGITS, SAMPLER, POST_PROCESS)

# (encoder tokens, encoder blocks, decoder rows, decoder blocks)
Sizes = tuple[int, int, int, int]


class Joined(NamedTuple):
    """The tokens of the requests that joined the runner with a step."""

    prompt_tokens: int = 0  # of those that had no output yet
    cached_tokens: int = 0  # those of them that were found in the prefix cache
    recomputed_tokens: int = 0  # what those that came back from a preemption have to run again


NONE_JOINED: Final = Joined()


@dataclass(slots=True)
class StepFacts:
    """A step's kind, sizes and requests."""

    kind: Literal["prefill", "decode", "mixed", "idle"]  # idle: all padding, for other ranks' sake
    real: Sizes
    padded: Sizes  # the bucket
    output_rows: int  # real rows of logits
    padded_output_rows: int
    # Lengths of block_list_encoder, block_indices_encoder, and the decoder's two.
    block_list_lengths: tuple[int, int, int, int]
    running: int  # requests that hold a slot
    kv_blocks_held: int  # less those that left a window; a shared block counts for each holder
    kv_blocks_total: int
    new_shape: bool  # first time on a back end that compiles shapes
    joined: Joined = NONE_JOINED
    # If it has drafts: the requests that decode, the drafts among `real`, and those accepted.
    drafts: tuple[int, int, int] | None = None
