"""The steps that FastDeploy's scheduler makes of some traffic, on its Gaudi path.

It serves running requests first, mixes prefill with decode, and ends a chunk on a block's edge. It
caches prefixes, and answers too, as with --enable-output-caching. Two things are kinder than the
original: a prompt that would push the padded step over the budget waits for the next step, and no
blocks are set aside for answers to come.
"""

from collections import deque
from dataclasses import dataclass, field

from benchmarks.card.fastdeploy_step import Settings, round_up, shape_of
from benchmarks.card.setting import CACHE_TOKENS, MAX_NUM_SEQS, Row
from benchmarks.card.traffic import Turn, Users
from hpu_runner.engine.block_pool import EMPTY_PREFIX, BlockPool, longer_prefix

# Compiling is not charged, so finer buckets than the defaults cost it nothing.
FINE = Settings(row_step=1, block_step=4)
SETTINGS = [
    Settings(),
    FINE._replace(block_size=128, max_num_batched_tokens=2048, prefill_rows=1),
    *(
        FINE._replace(max_num_batched_tokens=tokens, prefill_rows=rows)
        for tokens in (1024, 2048, 4096)
        for rows in (1, 2)
    ),
]


@dataclass(slots=True, eq=False)
class _Request:
    turn: Turn
    tokens: list[int]  # the prompt, and the answer to come
    computed: int = 0
    blocks: list[int] = field(default_factory=list)
    cached_blocks: int = 0
    prefix: bytes = EMPTY_PREFIX


def shapes(turns, settings):
    """Yields each step's shape."""
    size, users = settings.block_size, Users(turns)
    pool, waiting, running = BlockPool(CACHE_TOKENS // size, size), deque(), []
    while users.unsent or waiting or running:
        waiting += [_Request(turn, turn.prompt + [0] * turn.answer) for turn in users.ready()]
        prefill, lengths = [], []
        for request in running:
            if request.computed >= len(request.turn.prompt):
                _advance(request, 1, pool)
                lengths.append(request.computed)
            elif count := _chunk(request, prefill, len(lengths), settings):
                prefill.append(Row(count, request.computed))
                _advance(request, count, pool)
        while waiting and len(running) < MAX_NUM_SEQS:
            request, prompt = waiting[0], waiting[0].turn.prompt
            [request.blocks], request.prefix = pool.find_prefix(prompt, len(prompt) - 1)
            request.cached_blocks = len(request.blocks)
            request.computed = request.cached_blocks * size
            if not (count := _chunk(request, prefill, len(lengths), settings)):
                break
            pool.hold(request.blocks)
            running.append(waiting.popleft())
            prefill.append(Row(count, request.computed))
            _advance(request, count, pool)
        yield shape_of(prefill, lengths, settings)
        for request in [each for each in running if each.computed == len(each.tokens) - 1]:
            running.remove(request)
            pool.release(request.blocks)
            users.answered(request.turn)


def _chunk(request, prefill, decode_rows, settings):
    """How many of its prompt's tokens join the rows that the step has so far."""
    size, most = settings.block_size, settings.max_num_batched_tokens
    budget = max(most - decode_rows - sum(row.tokens for row in prefill), 0)
    wanted = len(request.turn.prompt) - request.computed
    count = wanted if wanted <= budget else budget // size * size
    longest = round_up(max([count, *(row.tokens for row in prefill)]), size)
    rows = len(prefill) + 1
    return count if rows <= settings.prefill_rows and rows * longest <= most else 0


def _advance(request, count, pool):
    size = pool.block_size
    request.computed += count
    while len(request.blocks) * size < request.computed:
        if not pool.num_free:
            raise RuntimeError("the traffic overfills the cache, and preemption is not described")
        request.blocks.append(pool.allocate())
    for index in range(request.cached_blocks, request.computed // size):
        tokens = request.tokens[index * size : (index + 1) * size]
        request.prefix = longer_prefix(request.prefix, tokens)
        pool.cache(request.blocks[index], request.prefix)
        request.cached_blocks = index + 1
