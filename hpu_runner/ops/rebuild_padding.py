"""Pick the rows that need logits out of a step's flat token axis, in one gather.

The runner computes `last_token_rows` before the model runs, so that the index travels in the
step's one upload. The two functions with FastDeploy's names upload it themselves.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from hpu_runner.forward_meta.meta import Ints

if TYPE_CHECKING:
    from paddle import Tensor


def last_token_rows(starts: Ints, lengths: Ints, first_decode_row: int, decodes: int) -> Ints:
    """The last token of each prefill row, then each real decode row."""
    decode = np.arange(first_decode_row, first_decode_row + decodes, dtype=np.int32)
    return np.concatenate([starts + lengths - 1, decode]) if len(starts) else decode


def rebuild_padding_v3_1(
    output: Tensor,
    batch_ids: ArrayLike,
    total_batch: int,
    seq_lens_encoder: ArrayLike,
    is_prompt: bool,
    *,
    encoder_starts: ArrayLike | None = None,
) -> Tensor:
    """`rebuild_padding_mixed_v3_1` for a step of encoder rows alone, or of decoder rows alone."""
    if not is_prompt and output.shape[0] != total_batch:
        raise ValueError(f"{total_batch} decoder rows are as many tokens, not {output.shape[0]}")
    present, absent = (batch_ids, total_batch), ((), 0)
    encoder, decoder = (present, absent) if is_prompt else (absent, present)
    return rebuild_padding_mixed_v3_1(
        output,
        *encoder,
        *decoder,
        seq_lens_encoder,
        encoder_starts=encoder_starts if is_prompt else None,
    )


def rebuild_padding_mixed_v3_1(
    output: Tensor,
    batch_ids_encoder: ArrayLike,
    total_batch_encoder: int,
    batch_ids_decoder: ArrayLike,
    total_batch_decoder: int,
    seq_lens_encoder: ArrayLike,
    *,
    encoder_starts: ArrayLike | None = None,
) -> Tensor:
    """[tokens, hidden] -> [total_batch_encoder + total_batch_decoder, hidden]

    The result holds the last real token of each encoder row, then each real decoder row, then
    padding, which repeats token 0. `batch_ids_*` are the real rows' slots, and `seq_lens_encoder`
    is indexed by slot. Encoder rows lie at equal strides unless `encoder_starts` places them.
    """
    import paddle

    from hpu_runner.ops.host_tensor import host_tensor

    slots, decoders = _flat(batch_ids_encoder), np.size(batch_ids_decoder)
    encoder_tokens = output.shape[0] - total_batch_decoder
    if len(slots) > total_batch_encoder or decoders > total_batch_decoder or encoder_tokens < 0:
        raise ValueError("there are more real rows than the total batch, or more rows than tokens")
    by_slot = _flat(seq_lens_encoder)
    if np.any((slots < 0) | (slots >= len(by_slot))):
        raise ValueError(f"an encoder slot is outside seq_lens_encoder, which has {len(by_slot)}")
    lengths = by_slot[slots]

    if encoder_starts is None:
        stride, spare = divmod(encoder_tokens, max(total_batch_encoder, 1))
        if spare:
            raise ValueError(
                f"{encoder_tokens} encoder tokens do not make {total_batch_encoder} equal rows; "
                "give encoder_starts for packed rows"
            )
        starts = np.arange(len(slots), dtype=np.int32) * stride
        ends = starts + stride
    else:
        starts = _flat(encoder_starts)[: len(slots)]
        if len(starts) < len(slots):
            raise ValueError(f"encoder_starts needs a start for each of {len(slots)} rows")
        ends = np.full_like(starts, encoder_tokens)
    if np.any((lengths < 1) | (starts < 0) | (starts + lengths > ends)):
        raise ValueError(f"encoder lengths {lengths.tolist()} do not fit their rows")

    rows = np.zeros(total_batch_encoder + total_batch_decoder, np.int32)
    rows[: len(slots) + decoders] = last_token_rows(starts, lengths, encoder_tokens, decoders)
    return paddle.index_select(output, host_tensor(rows)._copy_to(output.place, True), axis=0)


def _flat(values: ArrayLike) -> Ints:
    return np.asarray(values, np.int32).reshape(-1)
