"""A runner that serves on a dry simulated card: shapes, memory and prices, but no arithmetic."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hpu_runner.config import RunnerConfig
from hpu_runner.model_runner.adapters import with_lora_limits
from hpu_runner.model_runner.folding import fold
from hpu_runner.model_runner.remedies import empty_card
from hpu_runner.model_runner.runner import ModelRunner
from hpu_runner.models.architectures.base import DecoderOnly
from hpu_runner.models.config_only import ConfigOnlyCheckpoint
from hpu_runner.models.fp8_plan import plan_fp8
from hpu_runner.ops import sim
from hpu_runner.ops.contract import Backend, BackendOptions
from hpu_runner.ops.groups import Ranks
from hpu_runner.ops.rendezvous import Rendezvous
from hpu_runner.ops.sim.card import Card

if TYPE_CHECKING:
    from hpu_runner.ops.sim.backend import SimBackend
    from hpu_runner.ops.sim.figures import Figures


class _DryRendezvous(Rendezvous):
    """A meeting with ranks that do not exist."""

    def __init__(self, card: Card) -> None:
        super().__init__(None)
        self._card = card

    def connect(self, layout: Ranks, backend: str, terms: object = None) -> Ranks:
        from hpu_runner.ops.sim.dry import dry_ranks

        return dry_ranks(layout, self._card)


class DryRunner(ModelRunner):
    """Rank 0 of the config's ranks, from config.json alone. Every token that it samples is 0.

    Start it up as any runner, or call `dry_runner`. The process has one card's memory, so close
    each before the next is loaded. As in the engine, each cache group has its own block table.
    """

    _checkpoint_type = ConfigOnlyCheckpoint

    def __init__(
        self, config: RunnerConfig, figures: Figures | None = None, *, apply_stop_rules: bool = True
    ) -> None:
        sim.install()
        import paddle  # noqa: F401  (loading the plugin makes a first card, which ours follows)

        self.card = Card(dry=True, figures=figures)
        config = with_lora_limits(config).replace(backend="sim", lora_modules={})  # empty seats
        nobody = _DryRendezvous(self.card)
        super().__init__(
            config,
            apply_stop_rules=apply_stop_rules,
            rank=0,
            rendezvous=nobody,
            table_per_group=True,
        )

    def load_model(self) -> None:
        from hpu_runner.models.layers.decoder import Decoder

        super().load_model()
        architecture = self._checkpoint.specs(self.ranks, self._limits.max_model_len)
        architecture.layout = self._cache_layout
        if isinstance(self._model, Decoder) and isinstance(architecture, DecoderOnly):
            plan = plan_fp8(self._checkpoint, self.ranks, self.backend)
            specs = (
                plan.apply(at, architecture.block(at)) for at in range(architecture.num_layers)
            )
            self._model.blocks = fold(self._model.blocks, specs, self.card)

    def close(self) -> None:
        super().close()
        self._ops = self.backend = self._create_backend(self.backend.options)  # it held weights
        empty_card()
        Card()  # whatever the process asks of the device next is computed

    def _create_backend(self, options: BackendOptions) -> Backend:
        from hpu_runner.ops.sim.backend import SimBackend

        return SimBackend(options, self.card)


def dry_backend(options: BackendOptions) -> SimBackend:
    """On a dry card of its own."""
    sim.install()
    from hpu_runner.ops.sim.backend import SimBackend

    return SimBackend(options, Card(dry=True))


def dry_runner(
    config: RunnerConfig, figures: Figures | None = None, *, apply_stop_rules: bool = True
) -> DryRunner:
    """Loaded, with its cache, and warmed up."""
    runner = DryRunner(config, figures, apply_stop_rules=apply_stop_rules)
    try:
        runner.load_model()
        runner.allocate_cache()
        runner.warm_up()
    except BaseException:
        runner.close()
        raise
    return runner
