"""The op contract: all that models and the runner may ask of a back end.

A back end is a factory. It turns a spec into an op that owns its packed weights. Activations are
Paddle tensors in the back end's own place and dtype; only its ops look inside them. No op changes
its inputs, and a result lasts as long as it is referenced, or until the next `upload`.

T: tokens in a pass, padding included. R: output rows. H: hidden size. V: vocabulary.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, TypeAlias

from hpu_runner.forward_meta.meta import Floats, ForwardMeta
from hpu_runner.forward_meta.sampling import Samples
from hpu_runner.forward_meta.shapes import Limits
from hpu_runner.forward_meta.step import Output, Step
from hpu_runner.ops.groups import Group
from hpu_runner.ops.specs import (
    AttentionSpec,
    CacheShape,
    EmbeddingSpec,
    ExpertsSpec,
    KeyValueSpec,
    MlpSpec,
    NormSpec,
    Projection,
)

if TYPE_CHECKING:
    from paddle import Tensor

Dtype = Literal["bfloat16", "float32"]
RowOp: TypeAlias = "Callable[[Tensor], Tensor]"  # each row on its own
PassOp: TypeAlias = "Callable[[Tensor, ForwardMeta], Tensor]"  # needs to know where tokens sit


class Embedding(Protocol):
    def __call__(self, ids: Tensor, meta: ForwardMeta, /) -> Tensor:
        """[T] int32 -> [T, H]"""

    def tied_head(self) -> RowOp:
        """`Backend.head` over this op's own token table, without a second copy of it."""


class AddNorm(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None, /) -> tuple[Tensor, Tensor]:
        """[T, H] each -> (norm(x + residual), x + residual)"""


@dataclass(frozen=True)
class BackendOptions:
    limits: Limits
    dtype: Dtype
    quantization: Literal["int8"] | None = None
    threads: int | None = None  # None: this rank's share of the cores that the process may use
    local_ranks: int = 1  # ranks on this machine, which share its cores and memory
    device_id: int = 0

    @property
    def weight_dtype(self) -> str:
        """What the back end keeps weights in."""
        return self.quantization or self.dtype


class Backend(ABC):
    """A back end raises `ConfigError`, when it or an op is made, for what it cannot serve."""

    # Whether each new shape costs a compilation, so that steps must be padded to a bucket plan.
    # Every back end accepts padded steps.
    compiles_shapes: ClassVar[bool] = False
    threads: int | None = None  # how many it computes on, if it has a pool of its own

    def __init__(self, options: BackendOptions) -> None:
        self.options = options

    # Ops that models are made of.

    @abstractmethod
    def embedding(self, spec: EmbeddingSpec) -> Embedding: ...

    @abstractmethod
    def add_norm(self, spec: NormSpec) -> AddNorm: ...

    @abstractmethod
    def attention(self, spec: AttentionSpec) -> PassOp:
        """[T, H] -> [T, H]"""

    @abstractmethod
    def cache_writer(self, spec: KeyValueSpec, cache_layer: int) -> PassOp:
        """Write the keys and values of x [T, H] for cross-attention to read. Returns x."""

    @abstractmethod
    def mlp(self, spec: MlpSpec) -> RowOp:
        """[T or R, H] -> [T or R, out]"""

    @abstractmethod
    def experts(self, spec: ExpertsSpec) -> RowOp:
        """[T, H] -> [T, H]"""

    @abstractmethod
    def head(self, spec: Projection) -> RowOp:
        """[R, H] -> [R, V on this rank] float32"""

    @abstractmethod
    def add(self, x: Tensor, y: Tensor) -> Tensor:
        """[T, H] each -> [T, H]"""

    # Ops across ranks. Models ask for them only when the group has several.

    @abstractmethod
    def all_reduce(self, group: Group) -> RowOp:
        """[T, H] -> the sum over `group`. The one op that may overwrite its input."""

    @abstractmethod
    def across_ranks(self, op: RowOp, data: Group, world: Group) -> RowOp:
        """Run `op` on the tokens of all `data` ranks, sum over `world`, and keep this rank's rows.

        The runner pads every rank to the same T.
        """

    @abstractmethod
    def gather_vocab(self, group: Group, vocab_size: int) -> RowOp:
        """[R, V on this rank] float32 -> [R, vocab_size]: side by side, less the padding."""

    def capture(self, forward: PassOp) -> PassOp:
        """`forward`, or a faster equal that replays its ops.

        `forward` calls nothing but this back end's ops, the same ones whatever the step. It is
        first called after `allocate_cache`, which may be called again later.
        """
        return forward

    # The KV cache.

    @abstractmethod
    def block_bytes(self, shape: CacheShape) -> int:
        """One block's keys and values, in all layers."""

    @abstractmethod
    def free_memory(self) -> int:
        """Bytes that weights or the cache could still take, leaving room for the largest step."""

    @abstractmethod
    def allocate_cache(self, shape: CacheShape, num_blocks: int) -> None:
        """Replace the cache by `num_blocks` blocks and the pad block, whose id is `num_blocks`."""

    @abstractmethod
    def fill_blocks(self, blocks: Sequence[int], value: float) -> None:
        """Overwrite these blocks in every layer. Compiles nothing new once it has run."""

    # One step, in order.

    @abstractmethod
    def upload(self, step: Step, *, overlapped: bool = False) -> None:
        """Send the whole step to the device, fill in its `device` fields, and copy its blocks.

        `overlapped`: the previous step has not been read, so do not wait for the device.
        """

    @abstractmethod
    def gather_rows(self, hidden: Tensor, output: Output) -> Tensor:
        """[T, H] -> [R, H]: the output's rows, or with `lengths`, the means of its runs."""

    @abstractmethod
    def sample(self, logits: Tensor, output: Output) -> Any:
        """Apply `output.sampling` to [R, V] float32, which stays as it is.

        Settings that were not there at `upload` are sent now.
        Returns a handle for `read_samples`, good until the step after the next is uploaded.
        Work for an option that no row uses may be skipped, provided that a plain greedy step, one
        with every option on, and one with `forced` tokens compile all there is for that R.
        """

    @abstractmethod
    def read_samples(self, handle: Any) -> Samples:
        """Wait for a `sample`. Launches nothing, so reads in a row cost one wait."""

    @abstractmethod
    def to_host(self, x: Tensor) -> Floats:
        """Wait for an activation and copy it out."""

    @abstractmethod
    def from_host(self, x: Floats) -> Tensor:
        """An activation with these values, for checking one op against another back end's."""

    def synchronize(self) -> None:  # noqa: B027 - a back end that works in line has nothing to await
        """Wait for all that was launched."""

    def counters(self) -> dict[str, int] | None:
        """Running totals kept by a device that counts, such as `recipes` and `host_syncs`."""
        return None
