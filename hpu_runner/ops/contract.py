"""The op contract: all that models and the runner may ask of a back end.

A back end is a factory. It turns a spec into an op that owns its packed weights. Activations are
Paddle tensors in the back end's own place and dtype; only its ops look inside them. No op changes
its inputs, and a result lasts as long as it is referenced, or until the next `upload`.

T: tokens in a pass, padding included. R: output rows. H: hidden size. V: vocabulary. E: experts.
Nq, Nk: query and KV heads. D: head size.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, TypeAlias

from hpu_runner.errors import ConfigError
from hpu_runner.forward_meta.meta import Floats, ForwardMeta
from hpu_runner.forward_meta.sampling import Samples
from hpu_runner.forward_meta.shapes import Limits
from hpu_runner.forward_meta.step import Output, Step
from hpu_runner.ops.cache_layout import CacheLayout
from hpu_runner.ops.groups import Group
from hpu_runner.ops.lora import Adapter, LoraLimits
from hpu_runner.ops.specs import (
    Activation,
    AttendSpec,
    AttentionSpec,
    ClampedGate,
    EmbeddingSpec,
    ExpertsSpec,
    KeyValueSpec,
    LatentAttentionSpec,
    MlpSpec,
    NormSpec,
    Projection,
    Rotary,
    RouteSpec,
    Weights,
)

if TYPE_CHECKING:
    from paddle import Tensor

Dtype = Literal["bfloat16", "float32"]
RowOp: TypeAlias = "Callable[[Tensor], Tensor]"  # each row on its own
PassOp: TypeAlias = "Callable[[Tensor, ForwardMeta], Tensor]"  # needs to know where tokens sit
PairOp: TypeAlias = "Callable[[Tensor, Tensor], Tensor]"  # each pair of rows on its own
WriteOp: TypeAlias = "Callable[[Tensor, Tensor, ForwardMeta], None]"
AttendOp: TypeAlias = "Callable[[Tensor, Tensor | None, Tensor | None, ForwardMeta], Tensor]"


class Embedding(Protocol):
    """The op that looks tokens up."""

    def __call__(self, ids: Tensor, meta: ForwardMeta, /) -> Tensor:
        """The tokens' embeddings: [T] int32 -> [T, H]."""

    def tied_head(self) -> RowOp:
        """`Backend.head` over this op's own token table, without a second copy of it."""


class AddNorm(Protocol):
    """The op that adds to the residual and norms the sum."""

    def __call__(self, x: Tensor, residual: Tensor | None = None, /) -> tuple[Tensor, Tensor]:
        """The norm of x + residual, and that sum: [T, H] each."""


@dataclass(frozen=True)
class BackendOptions:
    """What a back end is made with."""

    limits: Limits
    dtype: Dtype
    quantization: Literal["int8", "int4", "fp8"] | None = None
    threads: int | None = None  # None: this rank's share of the cores that the process may use
    local_ranks: int = 1  # ranks on this machine, which share its cores and memory
    device_id: int = 0
    kv_cache_dtype: Literal["auto", "int8", "fp8"] = "auto"
    lora: LoraLimits | None = None
    calibration: str | None = None  # the file of scales for fp8

    @property
    def weight_dtype(self) -> str:
        """What the back end keeps weights in. FP8 is only for those with `Projection.fp8`."""
        return self.dtype if self.quantization in (None, "fp8") else self.quantization

    @property
    def head_dtype(self) -> str:
        """Logits suffer most from rounding, and a head is a small share of a model."""
        return "int8" if self.weight_dtype == "int4" else self.weight_dtype

    @property
    def cache_dtype(self) -> str:
        """What the back end keeps keys and values in."""
        return self.dtype if self.kv_cache_dtype == "auto" else self.kv_cache_dtype

    def require_served(
        self, backend: str, weights: Collection[str] = (), caches: Collection[str] = ()
    ) -> None:
        """Refuse narrow formats other than those that the back end of that name has."""
        for key, value, served in (
            ("quantization", self.quantization, weights),
            ("kv_cache_dtype", self.kv_cache_dtype, caches),
        ):
            if value not in (None, "auto", *served):
                others = "hpu or sim" if value == "fp8" else "cpu"
                raise ConfigError(
                    f"the {backend} back end cannot run {key} {value}. Leave out "
                    f"--{key.replace('_', '-')}, or use --backend {others}"
                )
        if self.calibration and "fp8" not in weights:
            raise ConfigError(
                f"the {backend} back end takes no calibration, which is for fp8. Leave out "
                "--calibration, or use --backend hpu or sim"
            )


class OpMaker(ABC):
    """The half of a back end that models are made with. Each method returns an op."""

    # Small ops, which every back end has of its own.

    @abstractmethod
    def embedding(self, spec: EmbeddingSpec) -> Embedding: ...

    @abstractmethod
    def add_norm(self, spec: NormSpec) -> AddNorm: ...

    @abstractmethod
    def head_norm(self, spec: NormSpec) -> RowOp:
        """The norm of each head on its own: [T, heads * D] -> the same. Its weight is [D]."""

    @abstractmethod
    def linear(self, spec: Projection) -> RowOp:
        """A projection: [T or R, in] -> [T or R, out]."""

    @abstractmethod
    def head_linear(self, weights: Weights) -> RowOp:
        """A projection for each head, [heads, out, in]: [T, heads * in] -> [T, heads * out]."""

    @abstractmethod
    def join_heads(self, heads: int) -> PairOp:
        """The op that joins each head's parts: [T, heads * A], [T, heads * B] -> A + B a head."""

    @abstractmethod
    def head(self, spec: Projection) -> RowOp:
        """The projection to logits: [R, H] -> [R, V on this rank] float32."""

    @abstractmethod
    def activation(self, name: Activation) -> RowOp:
        """An activation function, at any width."""

    @abstractmethod
    def scale(self, factor: float) -> RowOp:
        """The product with a constant, at any width. It and `tanh` also take logits."""

    @abstractmethod
    def clamped_gate(self, spec: ClampedGate) -> PairOp:
        """A clamped gate and what it gates, of one shape -> that shape."""

    @abstractmethod
    def rotate(self, spec: Rotary) -> PassOp:
        """The rotary embedding of each head: [T, heads * D] -> the same."""

    @abstractmethod
    def write_cache(self, layer: int, group: int = 0) -> WriteOp:
        """The op that caches keys and values, [T, Nk * D] each, in this layer of this group."""

    @abstractmethod
    def attend(self, spec: AttendSpec) -> AttendOp:
        """Attention: queries [T, Nq * D], keys and values [T, Nk * D] -> [T, Nq * D].

        It caches the keys and values first. With None for both, it reads what is there.
        With `latent_dim` L, the values are always None, and the result is [T, Nq * L].
        """

    @abstractmethod
    def route(self, spec: RouteSpec) -> RowOp:
        """The router: [T, H] -> weights [T, E]."""

    @abstractmethod
    def weigh(self, column: int) -> PairOp:
        """The op that scales each row of [T, H] by its value in one column of weights [T, E]."""

    # Large ops. `ComposingBackend` makes them of the small ones, and a back end may fuse them.

    @abstractmethod
    def attention(self, spec: AttentionSpec) -> PassOp:
        """An attention block: [T, H] -> [T, H]."""

    @abstractmethod
    def latent_attention(self, spec: LatentAttentionSpec) -> PassOp:
        """An attention block that caches latents: [T, H] -> [T, H]."""

    @abstractmethod
    def cache_writer(self, spec: KeyValueSpec, layer: int, group: int = 0) -> PassOp:
        """The op that caches the keys and values of x [T, H] for cross-attention, and returns x."""

    @abstractmethod
    def mlp(self, spec: MlpSpec) -> RowOp:
        """An MLP: [T or R, H] -> [T or R, out]."""

    @abstractmethod
    def mix_experts(self, experts: Sequence[MlpSpec], first_expert: int) -> PairOp:
        """The sum of these experts on x [T, H], under their columns of weights [T, E]."""

    @abstractmethod
    def experts(self, spec: ExpertsSpec) -> RowOp:
        """A router and its experts: [T, H] -> [T, H]."""

    # Ops across ranks. Models ask for them only when the group has several.

    @abstractmethod
    def all_reduce(self, group: Group) -> RowOp:
        """The sum of [T, H] over `group`. It is the one op that may overwrite its input."""

    @abstractmethod
    def across_ranks(self, op: RowOp, data: Group, world: Group) -> RowOp:
        """Run `op` on the tokens of all `data` ranks, sum over `world`, and keep this rank's rows.

        The runner pads every rank to the same T.
        """

    @abstractmethod
    def gather_vocab(self, group: Group, vocab_size: int) -> RowOp:
        """All ranks' logits, less the padding: [R, V on this rank] float32 -> [R, vocab_size]."""


class Backend(OpMaker):
    """A device's ops, its KV cache, and its part in a step.

    It raises `ConfigError`, when it, an op or its cache is made, for what it cannot serve.
    """

    # Whether each new shape costs a compilation, so that steps must be padded to a bucket plan.
    # Every back end accepts padded steps.
    compiles_shapes: ClassVar[bool] = False
    has_fp8: ClassVar[bool] = False  # whether `takes_fp8` is ever true
    # Rough costs, which decide how much is drafted.
    ridge_rows: int = 8  # a decode step of so many computes for as long as it reads the weights
    least_layer_bytes: int = 0  # a layer takes at least as long as reading this many weights
    threads: int | None = None  # how many it computes on, if it has a pool of its own
    description = ""  # what it chose to run on, for people

    def __init__(self, options: BackendOptions) -> None:
        self.options = options

    @abstractmethod
    def beside(self, options: BackendOptions) -> Backend:
        """A back end for a second model, with ops and a cache of its own.

        It shares this one's device, threads and token feed, and needs no `close`. Upload to it only
        while this one is idle.
        """

    # Ops that have nothing to be made of, and so run at once.

    @abstractmethod
    def add(self, x: Tensor, y: Tensor) -> Tensor:
        """The sum of two activations of one shape."""

    @abstractmethod
    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        """The product, value by value, of two different activations of one shape."""

    def capture(self, forward: PassOp) -> PassOp:
        """`forward`, or a faster equal that replays its ops.

        `forward` calls nothing but this back end's ops, the same ones whatever the step. It is
        first called after `allocate_cache`, which may be called again later.
        """
        return forward

    # The KV cache.

    @abstractmethod
    def block_bytes(self, layout: CacheLayout) -> int:
        """One block's keys and values, in all layers."""

    def narrow_bytes(self, spec: Projection) -> int | None:
        """What it keeps of a quantized projection, or None if it widens that. Reads no values."""
        return None

    def takes_fp8(self, spec: AttentionSpec | MlpSpec | ExpertsSpec) -> bool:
        """Whether it can run this op with `Projection.fp8`. Reads no values."""
        return False

    @abstractmethod
    def free_memory(self) -> int:
        """Bytes that weights or the cache could still take, leaving room for the largest step."""

    @abstractmethod
    def allocate_cache(self, layout: CacheLayout, num_blocks: int) -> None:
        """Replace the cache by `num_blocks` blocks and the pad block, whose id is `num_blocks`."""

    @abstractmethod
    def fill_blocks(self, blocks: Sequence[int], value: float) -> None:
        """Overwrite these blocks in every layer. Compiles nothing new once it has run."""

    # One step, in order.

    @abstractmethod
    def seat_adapter(self, seat: int, adapter: Adapter) -> None:
        """Replace a seat's adapter for later steps. Compiles nothing new once it has run."""

    @abstractmethod
    def upload(self, step: Step, *, overlapped: bool = False) -> None:
        """Send the whole step to the device, fill in its `device` fields, and copy its blocks.

        `overlapped`: the previous step has not been read, so do not wait for the device.
        """

    @abstractmethod
    def feed(self, meta: ForwardMeta) -> None:
        """Fill in the `ids_remove_padding` of a pass of a `chained` step, as the feed is now."""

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

    def close(self) -> None:
        """End whatever threads the back end has."""

    def warming_up(self) -> AbstractContextManager[None]:
        """Surrounds warmup's steps. It raises `DeviceError` if the device could not run one."""
        return nullcontext()

    def synchronize(self) -> None:
        """Wait for all that was launched."""

    def counters(self) -> dict[str, int] | None:
        """Running totals kept by a device that counts, such as `recipes` and `host_syncs`."""
        return None
