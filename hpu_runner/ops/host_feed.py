"""The token feed of a back end that computes on the host."""

from __future__ import annotations

import numpy as np

from hpu_runner.forward_meta.meta import ForwardMeta, Ints
from hpu_runner.forward_meta.sampling import Samples
from hpu_runner.forward_meta.shapes import Limits
from hpu_runner.forward_meta.step import Output


class HostFeed:
    """The last step's tokens, kept for a step that is submitted before they are read."""

    def __init__(self, limits: Limits) -> None:
        self._tokens: Ints = np.zeros(limits.max_output_rows, np.int32)

    def keep(self, output: Output, samples: Samples) -> None:
        if (places := output.feed_places) is not None:
            self._tokens[places] = samples.tokens[: len(places)].clip(0)  # one may have failed
        elif output.feeds:
            kept = samples.tokens[: len(self._tokens)]
            self._tokens[: len(kept)] = kept

    def token_ids(self, meta: ForwardMeta) -> Ints:
        """[T] the pass's tokens, the fed ones filled in."""
        if meta.feed_rows is None:
            return meta.token_ids
        ids, fed = meta.token_ids.copy(), meta.feed_rows >= 0
        ids[fed] = self._tokens[meta.feed_rows[fed]]
        return ids
