import itertools

from hpu_runner.engine.block_pool import EMPTY_PREFIX, BlockPool, longer_prefix


def fill(pool, tokens):
    """Cache `tokens` in new blocks, which stay held."""
    blocks, prefix, size = [], EMPTY_PREFIX, pool.block_size
    for start in range(0, len(tokens), size):
        blocks.append(pool.allocate())
        prefix = longer_prefix(prefix, tokens[start : start + size])
        pool.cache(blocks[-1], prefix)
    return blocks


def found(pool, tokens):
    return pool.find_prefix(tokens, len(tokens))[0][0]


def test_a_block_is_found_only_after_the_same_prefix():
    pool = BlockPool(8, 2)
    blocks = fill(pool, [1, 2, 3, 4])
    assert found(pool, [1, 2, 3, 4, 5]) == blocks
    assert found(pool, [1, 2, 3, 9]) == blocks[:1]
    assert found(pool, [3, 4]) == []
    assert pool.find_prefix([1, 2, 3, 4], limit=3)[0] == [blocks[:1]]


def test_tokens_with_equal_hashes_do_not_collide():
    a, b = [5], [5 + 2**61 - 1]
    assert hash(tuple(a)) == hash(tuple(b))
    pool = BlockPool(2, 1)
    fill(pool, a)
    assert found(pool, b) == []


def test_a_reused_block_does_not_lead_to_its_old_successor():
    pool = BlockPool(2, 1)
    first, _ = fill(pool, [1, 2])
    pool.release([first])
    assert fill(pool, [7]) == [first]
    assert found(pool, [7, 2]) == [first]


def test_eviction_takes_the_end_of_the_oldest_prefix():
    pool = BlockPool(4, 1)
    old, new = fill(pool, [1, 2]), fill(pool, [3, 4])
    pool.release(old)
    pool.release(new)
    assert pool.allocate() == old[1]
    assert (found(pool, [1, 2]), found(pool, [3, 4])) == (old[:1], new)


def test_a_shared_block_is_free_only_after_its_last_holder():
    pool = BlockPool(3, 1)
    blocks = fill(pool, [1])
    pool.hold(blocks)
    pool.release(blocks)
    assert pool.num_free == 2
    pool.release(blocks)
    assert pool.num_free == 3


def test_a_long_run_touches_few_blocks():
    pool, touched = BlockPool(10**9, 1, max_idle=10), set()
    for request in range(200):
        blocks = fill(pool, [request, 1, 2, 3])
        touched.update(blocks)
        pool.release(blocks)
    assert len(touched) <= 10 + 4
    assert len(found(pool, [198, 1, 2, 3])) == 4


def test_prefixes_that_come_back_earn_the_memory_to_keep_them():
    pool, hits = BlockPool(10**6, 1, max_idle=10), []
    for _ in range(4):
        for chat in range(6):
            tokens = [100 + chat, *range(7)]
            hits.append(len(found(pool, tokens)))
            pool.release(fill(pool, tokens))
    assert hits[-6:] == [8] * 6
    assert pool.allocate() < 2 * 6 * 8


def test_a_hit_ends_at_the_last_block_whose_next_query_misses_nothing():
    tokens = list(range(10))
    for window, kept in itertools.product((1, 2, 3, 4, 5), itertools.product((0, 1), repeat=5)):
        pool, prefix = BlockPool(10, 2, windows=(None, window)), EMPTY_PREFIX
        for column in range(5):
            prefix = longer_prefix(prefix, tokens[2 * column : 2 * column + 2])
            for group in [0] * (column < 4) + [1] * kept[column]:
                pool.cache(pool.allocate(), prefix, group)
        usable = [
            end
            for end in range(0, 9, 2)
            if all(kept[position // 2] for position in range(max(end - window + 1, 0), end))
        ]
        full, sliding = pool.find_prefix(tokens, 10)[0]
        assert 2 * len(full) == 2 * len(sliding) == usable[-1]
