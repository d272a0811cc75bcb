"""Sampling on the card. All that a step reports comes back in one float32 tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from hpu_runner.forward_meta.meta import ForwardMeta
from hpu_runner.forward_meta.sampling import FAILED, MAX_LOGPROBS, Samples, SamplingMeta
from hpu_runner.forward_meta.shapes import Limits
from hpu_runner.forward_meta.step import Output
from hpu_runner.ops.hpu.bitmask import Bitmask
from hpu_runner.ops.hpu.device import Device, Packet
from hpu_runner.ops.hpu.draw import Draw, count, take
from hpu_runner.ops.hpu.edits import Edits

Keep = Callable[[Tensor], None]  # puts tokens [R, 1] in the feed


class Report(NamedTuple):
    """Each row: token, sum of its raw logits, largest edited logit. Then, if log-probabilities are
    wanted: the token's raw logit, the number of larger ones, the softmax's denominator, the
    largest few logits, and their tokens."""

    columns: Tensor
    num_logprobs: int | None
    uploads: int  # the device's, when this was launched

    def read(self, device: Device) -> Samples:
        columns = device.fetch(self.columns, self.uploads)
        finite = (columns[:, 1] < np.inf) & (columns[:, 2] > -np.inf)
        samples = Samples(np.where(finite, columns[:, 0], FAILED).astype(np.int32))
        if self.num_logprobs is None:
            return samples
        columns = np.where(finite[:, None], columns, np.float32(1))
        chosen, larger, denominator = columns[:, 3:6].T
        logits, tokens = np.split(columns[:, 6:], 2, axis=1)
        order = np.lexsort((tokens, -logits))[:, : self.num_logprobs]  # topk leaves ties unordered
        largest, log_denominator = logits.max(axis=1), np.log(denominator)
        samples.logprobs = chosen - largest - log_denominator
        samples.ranks = 1 + larger.astype(np.int32)
        samples.top_tokens = np.take_along_axis(tokens, order, axis=1).astype(np.int32)
        top = np.take_along_axis(logits, order, axis=1)
        samples.top_logprobs = top - largest[:, None] - log_denominator[:, None]
        return samples


class Sampling:
    """One `SamplingMeta`, as it joins the step's packet. Unused options launch nothing."""

    def __init__(self, packet: Packet, meta: SamplingMeta, keep: Keep | None) -> None:
        self._device, self._num_logprobs, self._keep = packet.device, meta.num_logprobs, keep
        self._forced = None if meta.forced is None else packet.floats(meta.forced[:, None])
        self._bitmask = None if meta.bitmask is None else Bitmask(packet, meta.bitmask)
        self._allowed = None if meta.allowed is None else Bitmask(packet, meta.allowed)
        self._edits = None if self._forced else Edits(packet, meta)
        self._draw = Draw(packet, meta) if self._edits and meta.temperature.any() else None

    def run(self, logits: Tensor) -> Report:
        logits = edited = self._bitmask.apply(logits) if self._bitmask else logits
        if self._edits:
            edited = self._edits.apply(self._allowed.apply(logits) if self._allowed else logits)
        largest = paddle.max(edited, axis=1, keepdim=True)
        if self._forced:
            tokens = self._forced.tensor
        elif self._draw:
            tokens = self._draw.tokens(edited, largest)
        else:
            tokens = paddle.argmax(edited, axis=1, keepdim=True, dtype="int32").cast("float32")
        if self._keep:
            self._keep(tokens)
        # A NaN always survives a sum, which the card's max does not promise.
        columns = [tokens, paddle.sum(logits, axis=1, keepdim=True), largest]
        if self._num_logprobs is not None:
            columns += self._logprobs(logits, tokens)
        return Report(paddle.concat(columns, axis=1), self._num_logprobs, self._device.uploads)

    def _logprobs(self, logits: Tensor, tokens: Tensor) -> list[Tensor]:
        chosen = take(self._device, logits, tokens)
        weights = paddle.exp(paddle.subtract(logits, paddle.max(logits, axis=1, keepdim=True)))
        # Always the most that can be asked for, since k is part of the recipe.
        top, top_tokens = paddle.topk(logits, min(MAX_LOGPROBS, logits.shape[1]), axis=1)
        return [
            chosen,
            count(paddle.less_than(chosen, logits)),
            paddle.sum(weights, axis=1, keepdim=True),
            top,
            top_tokens.cast("float32"),
        ]


class TokenFeed:
    """The last step's tokens, kept on the card for a step that is submitted before they are read.

    They pass through one buffer, and are filled in at the most tokens that a step can have. So no
    recipe depends on the size of the step that takes them.
    """

    def __init__(self, device: Device, limits: Limits) -> None:
        self._device, self._rows = device, limits.max_output_rows
        self._most_tokens = limits.max_num_batched_tokens + limits.max_num_seqs
        # The first stays 0, and the second half is for padding that has no place.
        self._tokens = device.upload(np.zeros(1 + 2 * self._rows, np.float32))

    def keeper(self, packet: Packet, output: Output) -> Keep:
        """What keeps the output's tokens, once the packet is sent."""
        if (places := output.feed_places) is None:
            return self._keep_in_order
        spare = self._rows + np.arange(len(output.rows) - len(places))
        index = packet.ints(1 + np.concatenate([places, spare]))
        return lambda tokens: self._put(index.tensor, tokens)

    def _put(self, index: Tensor, tokens: Tensor) -> None:
        self._device.vendor.index_copy_(self._tokens, index, tokens.reshape([-1]), 0)

    def _keep_in_order(self, tokens: Tensor) -> None:
        rows = tokens.shape[0]
        if rows <= self._rows:
            index = self._device.constant(
                ("feed", rows), lambda: np.arange(1, rows + 1, dtype=np.int32)
            )
            self._put(index, tokens)

    def request(self, packet: Packet, meta: ForwardMeta) -> Callable[[], Tensor]:
        """What gives the pass's token ids, [T] int32, once the packet is sent."""
        count = len(meta.token_ids)
        if meta.feed_rows is None or not (meta.decode.num_tokens or meta.feed_rows.max() >= 0):
            known = packet.ints(meta.token_ids)
            return lambda: known.tensor
        room = max(count, self._most_tokens)
        ids, index = packet.ints(meta.token_ids, room), packet.ints(meta.feed_rows + 1, room)

        def filled_in() -> Tensor:
            fed = paddle.index_select(self._tokens, index.tensor).cast("int32")
            return paddle.add(ids.tensor, fed)[:count]

        return filled_in
