"""Token types: which text of a pair each prompt token belongs to, as BERT embeds it."""

from __future__ import annotations

import numpy as np

from hpu_runner.errors import RequestError
from hpu_runner.forward_meta.meta import Ints
from hpu_runner.model_runner.batch import Request
from hpu_runner.model_runner.checked import CheckedRequest, as_ints
from hpu_runner.model_runner.feature import Feature, FeatureSetup
from hpu_runner.model_runner.prepared import PreparedStep


class TokenTypes(Feature):
    """Fills `ForwardMeta.token_types`. A request that gives none has zeros."""

    def __init__(self, setup: FeatureSetup) -> None:
        super().__init__(setup)
        self._types: dict[int, Ints | None] = {}  # by slot

    def check(self, request: Request, checked: CheckedRequest) -> None:
        if request.token_type_ids is None:
            return
        types = as_ints(request.token_type_ids, "token_type_ids")
        last = max(self.info.num_token_types - 1, 0)
        if len(types) != checked.num_prompt or types.min() < 0 or types.max() > last:
            raise RequestError(
                f"token_type_ids needs one value from 0 to {last} for each of the "
                f"{checked.num_prompt} prompt tokens"
            )
        checked.token_types = types if types.any() else None

    def join(self, slot: int, request: CheckedRequest) -> bool:
        self._types[slot] = request.token_types
        return request.token_types is not None

    def add_outputs(self, prepared: PreparedStep) -> None:
        meta = prepared.step.meta
        meta.token_types = np.zeros_like(meta.token_ids)
        for at, slot, start, count in zip(
            meta.prefill.token_starts, *prepared.prefill, strict=True
        ):
            if (types := self._types[slot]) is not None:
                meta.token_types[at : at + count] = types[start : start + count]
