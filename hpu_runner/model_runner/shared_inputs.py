"""The state of the running requests: host arrays in which each request keeps one row, its slot."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping
from operator import attrgetter

import numpy as np

from hpu_runner.forward_meta.build import Tables
from hpu_runner.forward_meta.meta import ForwardMeta, Ints
from hpu_runner.forward_meta.shapes import Limits
from hpu_runner.model_runner.batch import ModelRunnerOutput
from hpu_runner.model_runner.request_checks import CheckedRequest


class SharedInputs:
    """S: slots. A row's stale tail is never read, so joining and leaving clear nothing."""

    def __init__(self, limits: Limits, pad_block: int, has_token_types: bool) -> None:
        slots = limits.max_num_seqs
        width = limits.max_model_len + 1  # a scored prompt of full length still samples a token

        def per_slot() -> Ints:
            return np.zeros(slots, np.int32)

        self.limits = limits
        self.slot_of: dict[str, int] = {}  # in order of joining
        self.tables = Tables(
            token_ids=np.zeros((slots, width), np.int32),
            block_tables=np.zeros((slots, limits.max_blocks_per_seq), np.int32),
            source_lens=per_slot(),
            block_size=limits.block_size,
            pad_block=pad_block,
            token_types=np.zeros((slots, width), np.int32) if has_token_types else None,
        )
        self.num_blocks = per_slot()  # [S] entries in its block table
        self.num_prompt = per_slot()  # [S]
        self.num_tokens = per_slot()  # [S] prompt and output, a token not yet read included
        self.num_computed = per_slot()  # [S] positions in the cache once all steps have run
        self.final_len = per_slot()  # [S] the length at which it ends
        self.ended = np.zeros(slots, np.bool_)  # [S] over, but the engine has yet to hear of it
        # [S] changes with the slot's holder, so that a late token never reaches a newcomer
        self.tenancy = np.zeros(slots, np.int64)
        self.blocks_held = 0  # the sum of `num_blocks`
        self._retired: dict[int, ModelRunnerOutput] = {}  # by slot, the output that tells of it
        self._free = list(range(slots))  # a heap: low slots first keeps few rows resident

    def slots_for(self, joining: int, leaving: list[int]) -> list[int]:
        """The slots that `join` will hand out once `leaving` have left; fewer if they run out."""
        return heapq.nsmallest(joining, self._free + leaving) if joining else []

    def join(self, request: CheckedRequest) -> int:
        slot = self.slot_of[request.request_id] = heapq.heappop(self._free)
        tables, length = self.tables, len(request.tokens)
        tables.token_ids[slot, :length] = request.tokens
        tables.source_lens[slot] = request.source_len
        if tables.token_types is not None:
            types = request.token_types
            tables.token_types[slot, :length] = 0 if types is None else types
        self.num_prompt[slot] = request.num_prompt
        self.num_tokens[slot] = length
        self.num_computed[slot] = request.num_computed
        self.final_len[slot] = request.final_len
        return slot

    def append_blocks(self, slot: int, blocks: list[int]) -> None:
        """Blocks past `max_model_len`, which some engines hand out ahead, are never needed."""
        row, held = self.tables.block_tables[slot], self.num_blocks.item(slot)
        end = min(held + len(blocks), len(row))
        row[held:end] = blocks[: end - held]
        self.num_blocks[slot] = end
        self.blocks_held += end - held

    def retire(self, slot: int, output: ModelRunnerOutput) -> None:
        """End a request, but keep its name known until the engine has the output that says so."""
        self.ended[slot] = True
        self.tenancy[slot] += 1
        self._retired[slot] = output

    def release_retired(self, output: ModelRunnerOutput) -> None:
        for request_id in output.finish_reasons:
            # The id may have gone to a newcomer since.
            if self._retired.get(self.slot_of.get(request_id, -1)) is output:
                self.leave(request_id)

    def leave(self, request_id: str) -> None:
        slot = self.slot_of.pop(request_id)
        self._retired.pop(slot, None)
        self.blocks_held -= self.num_blocks.item(slot)
        self.num_blocks[slot] = 0
        self.ended[slot] = False
        self.tenancy[slot] += 1
        heapq.heappush(self._free, slot)


class ShareInputsView(Mapping[str, Ints]):
    """The last step's inputs under FastDeploy's names."""

    _FIELDS: Mapping[str, str] = {
        "ids_remove_padding": "token_ids",
        "block_list_encoder": "prefill.block_list",
        "block_indices_encoder": "prefill.block_indices",
        "block_list_decoder": "decode.block_list",
        "block_indices_decoder": "decode.block_indices",
    }

    def __init__(self, meta: ForwardMeta) -> None:
        self._meta = meta

    def __getitem__(self, name: str) -> Ints:
        field: Ints = attrgetter(self._FIELDS[name])(self._meta)
        return field

    def __iter__(self) -> Iterator[str]:
        return iter(self._FIELDS)

    def __len__(self) -> int:
        return len(self._FIELDS)
