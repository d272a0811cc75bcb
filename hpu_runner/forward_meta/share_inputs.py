"""`ModelRunner.share_inputs`: a pass's inputs under FastDeploy's names."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType

from hpu_runner.forward_meta.meta import ForwardMeta, Ints


def share_inputs(meta: ForwardMeta) -> Mapping[str, Ints]:
    """FastDeploy knows one block table a request, so the lists are the first cache group's."""
    prefill, decode = meta.prefill.blocks[0], meta.decode.blocks[0]
    return MappingProxyType(
        {
            "ids_remove_padding": meta.token_ids,
            "block_list_encoder": prefill.block_list,
            "block_indices_encoder": prefill.block_indices,
            "block_list_decoder": decode.block_list,
            "block_indices_decoder": decode.block_indices,
        }
    )
