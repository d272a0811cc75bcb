"""ModelRunner: loads a model, and turns each scheduler decision into tokens."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from hpu_runner import environment
from hpu_runner.config import RunnerConfig
from hpu_runner.errors import ConfigError, RunnerError
from hpu_runner.forward_meta.meta import ForwardMeta, Ints
from hpu_runner.forward_meta.shapes import Buckets, ExactSizes
from hpu_runner.forward_meta.share_inputs import share_inputs
from hpu_runner.model_runner import remedies, sizing
from hpu_runner.model_runner.adapters import Adapters
from hpu_runner.model_runner.batch import ModelRunnerOutput, Request
from hpu_runner.model_runner.batch_forms import AnyBatch
from hpu_runner.model_runner.cache_shape import CacheShape
from hpu_runner.model_runner.draft_model import DraftModel, check_draft_model
from hpu_runner.model_runner.executor import Executor
from hpu_runner.model_runner.feature import FeatureSetup
from hpu_runner.model_runner.features import FEATURES
from hpu_runner.model_runner.features.bitmasks import Bitmasks
from hpu_runner.model_runner.features.speculation import proposer
from hpu_runner.model_runner.lockstep import Lockstep, lay_out_ranks
from hpu_runner.model_runner.pending import LaunchedStep, PendingStep
from hpu_runner.model_runner.request_check import RequestChecker
from hpu_runner.model_runner.requests import RequestTable
from hpu_runner.model_runner.retention import Retention
from hpu_runner.model_runner.shape_guard import ShapeGuard
from hpu_runner.model_runner.terms import terms_of
from hpu_runner.model_runner.warmup import warm_up
from hpu_runner.models.checkpoint import Checkpoint
from hpu_runner.models.info import ModelInfo
from hpu_runner.ops.contract import Backend, BackendOptions
from hpu_runner.ops.measuring import MeasuringBackend
from hpu_runner.ops.registry import ON_A_CARD, create_backend
from hpu_runner.ops.rendezvous import Rendezvous
from hpu_runner.ops.timed import time_ops
from hpu_runner.profiling.step_profiler import StepProfiler

if TYPE_CHECKING:
    from hpu_runner.models.base import Model

_Runner = TypeVar("_Runner", bound="ModelRunner")


class ModelRunner:
    """One replica's model, KV cache and running requests. Use it from one thread at a time.

    The engine owns the block ids and decides what runs. With `apply_stop_rules=False` it also
    decides when a request ends; the runner then ends only those that fail.

    With several ranks, each process makes its own runner. It gives its `rank` and the `rendezvous`
    ("host:port", where rank 0 will listen), or neither under `paddle.distributed.launch`.

    With `table_per_group` a request has a block table for each of `cache_windows`, and the engine
    may reuse a block that has left its window. Without it, one table keeps every position.
    """

    _checkpoint_type = Checkpoint

    def __init__(
        self,
        config: RunnerConfig,
        *,
        apply_stop_rules: bool = True,
        rank: int | None = None,
        rendezvous: str | Rendezvous | None = None,
        table_per_group: bool = False,
    ) -> None:
        """Reads the model's configuration and no weights. `from_config` does all the rest too."""
        if not isinstance(config, RunnerConfig):
            raise ConfigError(f"expected a RunnerConfig, got {type(config).__name__}")
        self._checkpoint = self._checkpoint_type.open(config.model, config.revision)
        self.model_info: ModelInfo = self._checkpoint.info
        self.model_folder: Path = self._checkpoint.folder
        self.config = config = sizing.resolve_config(config, self.model_info)
        self._limits = sizing.limits_of(config)
        self._apply_stop_rules = apply_stop_rules
        self.ranks = lay_out_ranks(config, rank, rendezvous)
        layout_of = partial(self._checkpoint.cache_layout, self.ranks, config.max_model_len)
        self._draft_checkpoint: Checkpoint | None = None
        if config.speculative_model:
            self._draft_checkpoint = self._checkpoint_type.open(config.speculative_model)
            check_draft_model(self._draft_checkpoint, self._checkpoint, config)
            table_per_group &= layout_of().windows[0] is None  # it needs a table that keeps all
        self._table_per_group = table_per_group
        self._cache_layout = layout_of(table_per_group=table_per_group)
        # For each block table of a request, how many positions a query sees in it. None is all.
        self.cache_windows = self._cache_layout.windows if table_per_group else (None,)

        world = self.ranks.world
        self.backend = self._create_backend(sizing.backend_options(config, world.rank))
        self.config = config.replace(threads=self.backend.threads or config.threads)
        self.buckets = self._plan_buckets()
        self._profiler = StepProfiler.from_env(
            rank=world.rank,
            world_size=world.size,
            wait=self.backend.synchronize,
            limits=asdict(self._limits),
            counters=self.backend.counters,
            model=config.model,
            backend=config.backend,
        )
        if world.size > 1:  # only now: a back end may have to come before Paddle's import
            meeting = rendezvous if isinstance(rendezvous, Rendezvous) else Rendezvous(rendezvous)
            models = self._checkpoint, self._draft_checkpoint
            terms = partial(terms_of, config, *models, self.backend, self.buckets)
            self.ranks = meeting.connect(self.ranks, config.backend, terms)
        self._lockstep = Lockstep(self.ranks)
        self._ops = self.backend
        self._measuring: MeasuringBackend | None = None
        if folder := environment.MEASURE_INTO.read():
            self._measuring = MeasuringBackend(self.backend, Path(folder, f"{world.rank}.json"))
            self._ops = cast("Backend", self._measuring)
        elif self._profiler.times_ops:
            self._ops = time_ops(self.backend, self._profiler)
        self._model: Model | None = None
        self._adapters: Adapters | None = None
        self._draft: DraftModel | None = None
        self._executor: Executor | None = None
        self._has_cache = False

    @classmethod
    def from_config(
        cls: type[_Runner],
        config: RunnerConfig,
        *,
        apply_stop_rules: bool = True,
        rank: int | None = None,
        rendezvous: str | Rendezvous | None = None,
        table_per_group: bool = False,
    ) -> _Runner:
        """A runner that is ready to serve."""
        runner = cls(
            config,
            apply_stop_rules=apply_stop_rules,
            rank=rank,
            rendezvous=rendezvous,
            table_per_group=table_per_group,
        )
        runner.load_model()
        runner.allocate_cache()
        runner.warm_up()
        return runner

    # Start-up, in order.

    def load_model(self) -> None:
        from hpu_runner.models.loader import load_model  # imports Paddle

        self.backend.block_bytes(self._cache_layout)  # refuses a layout that it cannot serve
        sizing.warn_of_widening(self._checkpoint, self.ranks, self._ops)
        try:
            sizing.check_weights_fit(self._checkpoint, self.ranks, self._ops)
        except sizing.NoRoomError as error:
            raise sizing.NoRoomError(f"{error}. {self._advice(self.config)}") from None
        self._adapters = self._load_adapters()  # first, so that a bad one is refused at once
        self._model = load_model(
            self._checkpoint, self._ops, self.ranks, table_per_group=self._table_per_group
        )
        if self._draft_checkpoint:
            step_bytes = sizing.step_bytes(self._checkpoint, self.ranks, self.backend)
            self._draft = DraftModel(self._draft_checkpoint, self.backend, self.config, step_bytes)

    @property
    def block_bytes(self) -> int:
        """The size of one KV block on this rank: keys and values, of the layers that share it.

        A draft model's count too, once it is loaded.
        """
        draft = self._draft.block_bytes if self._draft else 0
        return self.backend.block_bytes(self._cache_layout) + draft

    def cache_budget(self) -> int:
        """Bytes that the KV cache can take, once the model is loaded."""
        return sizing.cache_budget(self.backend.free_memory())

    def allocate_cache(self, num_blocks: int | None = None) -> None:
        """Make blocks 0 to `num_blocks` - 1 (default: the config's). Drops running requests."""
        if self._model is None or self._adapters is None:
            raise RunnerError("call load_model before allocate_cache")
        config = self.config if num_blocks is None else self.config.replace(num_blocks=num_blocks)
        self._drop_cache()  # or it would count as taken
        free, limits = self.backend.free_memory(), self._limits
        retention = Retention(limits.block_size, self.cache_windows)
        try:
            count = sizing.count_blocks(
                config.num_blocks, limits, retention, self.block_bytes, free
            )
        except sizing.NoRoomError as error:
            raise sizing.NoRoomError(f"{error}. {self._advice(config)}") from None
        count = self._lockstep.fewest(count)
        self._ops.allocate_cache(self._cache_layout, count)
        if self._draft:
            self._draft.allocate_cache(count)
        self._has_cache = True
        self.config = self.config.replace(num_blocks=count)
        table = RequestTable(limits, count, retention, self._cache_layout.windows)
        info = self.model_info
        setup = FeatureSetup(
            info, table, self._apply_stop_rules, self._lockstep.shared_seed(), self._adapters
        )
        features = [make(setup) for make in FEATURES]
        if most := self.config.num_speculative_tokens:
            features.append(proposer(setup, features, most, self.backend.ridge_rows, self._draft))
        self._setup = setup
        self._executor = Executor(
            model=self._model,
            backend=self._ops,
            table=table,
            requests=RequestChecker(info.vocab_size, limits, count, retention, features),
            shapes=ShapeGuard(
                self.buckets,
                compiles=self.backend.compiles_shapes and not self._measuring,
                strict=self.config.strict_shapes,
                causal=not info.has_source,
            ),
            lockstep=self._lockstep,
            profiler=self._profiler,
        )

    def warm_up(self) -> None:
        """Compile every bucket, unless HPU_WARMUP_BUCKET is 0."""
        if self.not_need_stop():
            raise RunnerError("warm up before any request joins")
        if (environment.WARMUP.read() or "").strip() != "0" and not self._measuring:
            if self._draft:
                self._draft.warm_up(self._ready().requests)
            warm_up(self._ready(), self.model_info, show_progress=self.ranks.world.rank == 0)

    # Serving.

    def check_request(self, request: Request) -> None:
        """Raise `RequestError` if `request` could never run, whatever blocks it were given."""
        self._ready().requests.check(request)

    def execute_model(self, model_forward_batch: AnyBatch = None) -> ModelRunnerOutput | None:
        """Run one step and wait for its tokens. Returns None if there is nothing to run.

        - A `ModelForwardBatch` is the step, exactly.
        - Requests in a list join, or get more blocks; then every running request advances.
        - With None, every running request advances. One whose next position has no block waits.

        A bad batch raises `RequestError`, and changes nothing.
        """
        step = self.submit(model_forward_batch)
        return step.result() if step else None

    def submit(self, model_forward_batch: AnyBatch = None) -> PendingStep | None:
        """`execute_model` without the wait: the next step can be submitted before this is read."""
        return self._ready().submit(model_forward_batch)

    def forward(self, model_forward_batch: AnyBatch = None) -> LaunchedStep | None:
        """The first half of `submit`, so that bitmasks can be worked out while the model runs."""
        launched = self._ready().forward(model_forward_batch, late_sampling=True)
        if launched is None:
            return None

        def sample(bitmasks: Mapping[str, Ints] | None) -> PendingStep:
            late = [] if bitmasks is None else [Bitmasks(self._setup, launched.prepared, bitmasks)]
            return self._ready().sample(launched, late)

        drafts, table = launched.prepared.drafts, self._ready().table
        return LaunchedStep(
            sample, drafts.by_request(table, launched.prepared.req_ids) if drafts else {}
        )

    def not_need_stop(self) -> bool:
        """True while a request is running."""
        return bool(self._executor and self._executor.table.slot_of)

    def close(self) -> None:
        """Write out the profile, and free the model and the cache.

        Data-parallel ranks wait for one another.
        """
        try:
            if self._executor:
                self._executor.close()
            if self._measuring:
                self._measuring.save()
        finally:
            self._profiler.close()
            self._model = self._adapters = None
            self._drop_cache()
            self._draft = None
            self.backend.close()
            self.ranks.world.close()

    # Adapters. With several ranks, make the same calls on each.

    def load_lora(self, name: str, folder: str | os.PathLike[str]) -> None:
        """Let requests run with this PEFT adapter, or raise `ModelError` and change nothing.

        If the name is loaded, its weights are replaced, for running requests too.
        """
        self._loaded_adapters().load(name, folder)

    def unload_lora(self, name: str) -> bool:
        """Returns whether it was loaded. Running requests keep it, but none can join with it."""
        return self._loaded_adapters().by_name.pop(name, None) is not None

    def list_loras(self) -> list[str]:
        """The names of the loaded adapters."""
        return list(self._loaded_adapters().by_name)

    # What the steps did.

    @property
    def forward_meta(self) -> ForwardMeta:
        """The last step's."""
        return self._ready().forward_meta

    @property
    def share_inputs(self) -> Mapping[str, Ints]:
        """The last step's token ids and block lists, under FastDeploy's names."""
        return share_inputs(self.forward_meta)

    def stats(self) -> dict[str, Any]:
        """Steps, tokens and padding since warmup, and the device's counters where it has any."""
        return self._ready().stats.report()

    @property
    def device_seconds(self) -> float:
        """Wall time since warmup spent launching ops or waiting for them."""
        return self._ready().stats.on_device.seconds

    @property
    def missed_shapes(self) -> int:
        """How many steps have had to compile a shape that warmup missed."""
        return self._ready().stats.missed_shapes

    @property
    def stage_seconds(self) -> dict[str, float]:
        """The host's time in each of a step's six stages, since warmup."""
        return {stage: spent / 1e9 for stage, spent in self._profiler.total_ns.items()}

    def start_profile(self, folder: str | os.PathLike[str], steps: range | None = None) -> None:
        """Trace and log the coming steps into `folder`: all until `stop_profile`, or `steps`."""
        self._profiler.start_session(Path(folder), steps or range(sys.maxsize))

    def stop_profile(self) -> None:
        """Write out what `start_profile` began. Without one, it does nothing."""
        self._profiler.stop_session()

    def _ready(self) -> Executor:
        if self._executor is None:
            raise RunnerError("the runner is closed, or has yet to load_model and allocate_cache")
        return self._executor

    def _loaded_adapters(self) -> Adapters:
        if self._adapters is None:
            raise RunnerError("the runner is closed, or has yet to load_model")
        return self._adapters

    def _load_adapters(self) -> Adapters:
        targets = self._checkpoint.lora_targets(self.ranks) if self.config.max_loras else ()
        adapters = Adapters(self._ops, targets)
        for name, folder in self.config.lora_modules.items():
            adapters.load(name, folder)
        return adapters

    def _drop_cache(self) -> None:
        self._executor = None
        if self._has_cache:
            self._has_cache = False
            self.backend.allocate_cache(self._cache_layout, 0)
            if self._draft:
                self._draft.allocate_cache(0)

    def _advice(self, config: RunnerConfig) -> str:
        """What would make room. A model that leaves a card no room at all is unloaded for this."""
        loaded, free = self._model is not None, self.backend.free_memory()
        if loaded and (most := sizing.most_blocks(self._limits, self.block_bytes, free)):
            return remedies.advise(config, [{"num_blocks": most}, {"num_blocks": None}])
        cache = CacheShape(self._checkpoint, self._table_per_group)
        if config.backend in ON_A_CARD:
            self._model = self._adapters = self._draft = None
            self._ops = self.backend = self._create_backend(self.backend.options)
            remedies.empty_card()
            rank = self.ranks.world.rank
            room = remedies.room_on_card(cache, self._create_backend, rank)
        else:
            room = remedies.room_on_host(cache, self.backend, self.ranks, loaded=loaded)
        return remedies.advise(config, remedies.find_remedies(config, cache, room))

    def _create_backend(self, options: BackendOptions) -> Backend:
        return create_backend(self.config.backend, options)

    def _plan_buckets(self) -> Buckets:
        from hpu_runner.forward_meta.buckets.plan import BucketPlan
        from hpu_runner.forward_meta.buckets.planner import plan_buckets

        if self.config.bucket_plan:
            return BucketPlan.load(Path(self.config.bucket_plan), self._limits)
        return (
            plan_buckets(self._limits, os.environ) if self.backend.compiles_shapes else ExactSizes()
        )
