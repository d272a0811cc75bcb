"""What all sources of drafts share: after each step they propose the next one's."""

from __future__ import annotations

from collections.abc import Iterator

from hpu_runner.forward_meta.meta import Indices
from hpu_runner.model_runner.checked import CheckedRequest
from hpu_runner.model_runner.feature import Feature, FeatureSetup
from hpu_runner.model_runner.features.sampling import SAMPLED
from hpu_runner.model_runner.features.speculation.lengths import DraftCosts
from hpu_runner.model_runner.results import Results


class Proposer(Feature):
    """Fills in the output's `draft_token_ids`. It comes after the features that end requests."""

    def __init__(self, setup: FeatureSetup, most: int, costs: DraftCosts) -> None:
        super().__init__(setup)
        self.most, self.costs = most, costs

    def join(self, slot: int, request: CheckedRequest) -> bool:
        return not request.pools

    def record(self, results: Results) -> None:
        output = results.output
        for _, _, owners in results.of(SAMPLED):
            last_rows = {place: row for row, place in enumerate(owners.places.tolist())}
            going_on = {
                name: row
                for place, row in last_rows.items()
                if (name := output.req_ids[place]) not in output.finish_reasons
            }
            room = self.table.limits.max_output_rows - len(going_on)
            if going_on and room:
                names, rows = list(going_on), list(going_on.values())
                drafts = self.propose(owners.slots[rows], owners.positions[rows] + 1, room)
                output.draft_token_ids = {names[index]: tokens for index, tokens in drafts}

    def propose(
        self, slots: Indices, lengths: Indices, room: int
    ) -> Iterator[tuple[int, list[int]]]:
        """Drafts, at most `room` in all, for some of these requests, by their index."""
        raise NotImplementedError
