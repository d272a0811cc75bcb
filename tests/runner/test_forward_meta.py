import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hpu_runner.forward_meta.build import Rows, Tables, build_forward_meta, needed_shape
from hpu_runner.forward_meta.shapes import StepShape

SLOTS, LENGTH, PAD = 6, 24, 999


def tables(block_size):
    columns = -(-LENGTH // block_size)
    return Tables(
        token_ids=np.arange(SLOTS * LENGTH, dtype=np.int32).reshape(SLOTS, LENGTH) + 1,
        block_tables=np.arange(SLOTS * columns, dtype=np.int32).reshape(1, SLOTS, -1),
        block_size=block_size,
        pad_block=PAD,
    )


def rows(triples):
    return Rows(*np.array(triples, np.int32).reshape(-1, 3).T.copy())


def test_a_padded_mixed_step():
    # Slot 2 runs positions 3 to 5, across a block's edge; slot 0 decodes position 8.
    meta = build_forward_meta(
        tables(4), rows([(2, 3, 3)]), rows([(0, 8, 1)]), StepShape(4, 3, 2, 4)
    )
    assert meta.token_ids.tolist() == [52, 53, 54, 0, 9, 0]
    assert meta.positions.tolist() == [3, 4, 5, 0, 8, 0]
    assert meta.cache_slots[0].tolist() == [51, 52, 53, 4 * PAD, 8, 4 * PAD]
    assert meta.prefill.blocks[0].block_list.tolist() == [12, 13, PAD]
    assert meta.prefill.blocks[0].block_indices.tolist() == [12, 13]
    assert meta.decode.blocks[0].block_list.tolist() == [0, 1, 2, PAD]
    assert meta.decode.blocks[0].block_indices.tolist() == [2, PAD]
    assert meta.seq_lens_encoder.tolist() == [0, 0, 3, 0, 0, 0]
    assert (meta.total_batch_encoder, meta.total_batch_decoder) == (1, 2)


def test_each_cache_group_has_its_own_blocks():
    two = tables(4)
    two.block_tables = np.concatenate([two.block_tables, 100 + two.block_tables])
    meta = build_forward_meta(two, rows([(2, 3, 2)]), rows([(0, 4, 1)]), StepShape(2, 2, 2, 3))
    assert meta.cache_slots.tolist() == [[51, 52, 4, 4 * PAD], [451, 452, 404, 4 * PAD]]
    assert [view.block_list.tolist() for view in meta.prefill.blocks] == [[12, 13], [112, 113]]
    assert [view.block_indices.tolist() for view in meta.decode.blocks] == [[1, PAD], [101, PAD]]


def test_several_queries_of_one_request_decode_as_a_row_each():
    queries = rows([(1, 3, 3), (0, 0, 1)]).token_by_token()
    meta = build_forward_meta(tables(4), Rows(), queries, needed_shape(Rows(), queries, 4))
    assert meta.positions.tolist() == meta.decode.context_lens.tolist() == [3, 4, 5, 0]
    assert meta.decode.blocks[0].block_list.tolist() == [6, 6, 7, 6, 7, 0]


chunks = st.lists(st.tuples(st.integers(0, 11), st.integers(1, 12)), max_size=SLOTS)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(chunks, st.integers(1, 9), st.integers(0, 8))
def test_every_row_finds_its_own_blocks_inside_one_strip(chunks, block_size, slack):
    source = tables(block_size)
    prefill = rows([(slot, *chunk) for slot, chunk in enumerate(chunks)])
    need = needed_shape(prefill, Rows(), block_size)
    strip = int(prefill.block_counts(block_size).max(initial=1)) + slack
    part = build_forward_meta(source, prefill, Rows(), StepShape(need.tokens + 1, strip)).prefill
    (view,) = part.blocks

    assert len(view.block_list) % strip == 0
    assert np.count_nonzero(view.block_list != PAD) == need.prefill_blocks
    for slot, (start, count) in enumerate(chunks):
        blocks, at = -(-(start + count) // block_size), view.block_starts[slot]
        assert (
            view.block_list[at : at + blocks].tolist()
            == source.block_tables[0, slot, :blocks].tolist()
        )
        assert at // strip == (at + blocks - 1) // strip
