"""From a checked checkpoint to a model on a back end."""

from __future__ import annotations

from hpu_runner.models.architectures.base import DecoderOnly
from hpu_runner.models.architectures.bert import Bert
from hpu_runner.models.architectures.t5 import T5
from hpu_runner.models.base import Model
from hpu_runner.models.checkpoint import Checkpoint
from hpu_runner.models.layers.decoder import Decoder
from hpu_runner.models.layers.encoder import Encoder
from hpu_runner.models.layers.encoder_decoder import EncoderDecoder
from hpu_runner.ops.contract import Backend
from hpu_runner.ops.groups import Ranks


def load_model(checkpoint: Checkpoint, backend: Backend, ranks: Ranks) -> Model:
    """Pack this rank's weights, a block at a time, letting go of each block's file pages."""
    specs = checkpoint.specs(ranks, backend.options.limits.max_model_len)
    if isinstance(specs, Bert):
        return Encoder(specs, backend)
    if isinstance(specs, T5):
        return EncoderDecoder(specs, backend)
    assert isinstance(specs, DecoderOnly)
    return Decoder(specs, backend)
