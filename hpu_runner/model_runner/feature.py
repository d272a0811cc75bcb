"""A feature: one thing that requests can ask of a step, with all its state and logic."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hpu_runner.model_runner.adapters import Adapters
from hpu_runner.model_runner.batch import Request
from hpu_runner.model_runner.checked import Changes, CheckedBatch, CheckedRequest
from hpu_runner.model_runner.drafts import Drafts
from hpu_runner.model_runner.prepared import PreparedStep
from hpu_runner.model_runner.requests import RequestTable
from hpu_runner.model_runner.results import Results
from hpu_runner.model_runner.sampling_params import SamplingParams
from hpu_runner.models.info import ModelInfo


@dataclass(frozen=True)
class FeatureSetup:
    """What a feature is made from: the model, the table of requests and the runner's options."""

    info: ModelInfo
    table: RequestTable
    apply_stop_rules: bool
    shared_seed: int | None  # set if other ranks sample the same requests
    adapters: Adapters


class Feature:
    """The hooks, in the order in which a request meets them. Each does nothing by default.

    A feature keeps its state in arrays by slot, and works on all of a step's rows at once. The
    hooks that take a step are called only while a running request uses the feature.
    """

    fills_drafts = False  # it has a draft model

    def __init__(self, setup: FeatureSetup) -> None:
        self.info, self.table = setup.info, setup.table

    def check(self, request: Request, checked: CheckedRequest) -> None:
        """Raise `RequestError` for what cannot be served, and amend `checked`. Keeps no state."""

    def check_batch(self, batch: CheckedBatch) -> None:
        """Raise `RequestError` for requests that cannot run together. Changes nothing."""

    def join(self, slot: int, request: CheckedRequest) -> bool:
        """Overwrite the slot's state. Returns whether the request uses this feature."""
        return False

    def fill_drafts(self, drafts: Drafts) -> None:
        """Pick the tokens of the drafts that are `to_fill`. It may lower their counts."""

    def add_passes(self, prepared: PreparedStep) -> None:
        """Add passes before the forward pass, which is laid out next, from `prepared`'s rows."""

    def add_outputs(self, prepared: PreparedStep) -> None:
        """Add to the laid-out step: outputs, or inputs of its own. The upload follows."""

    def add_sampling(self, prepared: PreparedStep) -> None:
        """Set or edit the outputs' sampling settings. The model may be running already."""

    def record(self, results: Results) -> None:
        """Put the step's results into its output, and end requests."""

    def warmup(self) -> Iterator[tuple[int, SamplingParams]]:
        """Requests that together run all of this feature's kernels: a prompt's length, options."""
        return iter(())

    def model_variants(self) -> Iterator[SamplingParams]:
        """Options under which the model itself runs other kernels. Each warms up every bucket."""
        return iter(())


class Features:
    """A runner's features, and which of them the running requests use."""

    def __init__(self, features: Sequence[Feature], table: RequestTable) -> None:
        self.all, self._table = features, table
        self._users: list[set[str]] = [set() for _ in features]
        self._running = 0
        self._in_use: list[Feature] = []

    def in_use_after(self, changes: Changes) -> Sequence[Feature]:
        """Tell the features of the joining requests, which the table must already have."""
        slot_of = self._table.slot_of
        if changes.joining or len(slot_of) != self._running:
            for feature, users in zip(self.all, self._users, strict=True):
                users.intersection_update(slot_of.keys() - changes.joining.keys())
                for request_id, request in changes.joining.items():
                    if feature.join(slot_of[request_id], request):
                        users.add(request_id)
            self._in_use = [f for f, users in zip(self.all, self._users, strict=True) if users]
            self._running = len(slot_of)
        return self._in_use
