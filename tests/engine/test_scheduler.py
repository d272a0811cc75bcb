"""The scheduler alone: every request that is through its prompt gets token 9."""

from hpu_runner import ModelRunnerOutput, Request
from hpu_runner.engine.block_pool import BlockPool
from hpu_runner.engine.scheduler import Scheduler
from hpu_runner.engine.task import Task


class Counting(Task):
    def __init__(self, prompt_len, new_tokens):
        super().__init__(Request("", [1] * prompt_len), prompt_len + new_tokens)

    def advance(self, run, sampled, output, runner_id):
        if run.computed == len(run.tokens):
            run.tokens.append(9)
        return [] if len(run.tokens) == run.max_len else None


def play(tasks, *, num_blocks=100, **options):
    """Each step's token counts, and the tasks' indices in the order that they ended."""
    options = {"max_num_seqs": 8, "token_budget": 8, "prefix_caching": False, **options}
    scheduler, steps, ended = Scheduler(BlockPool(num_blocks, 4), **options), [], []
    for task in tasks:
        scheduler.add(task)
    while scheduler.num_tasks:
        counts = scheduler.schedule().num_scheduled_tokens
        assert counts, "a step without progress"
        steps.append(list(counts.values()))
        ended += scheduler.update(ModelRunnerOutput(list(counts), [[9]] * len(counts)))
    assert scheduler.pool.num_free == num_blocks
    return steps, [tasks.index(task) for task in ended]


def test_a_long_prompt_runs_in_chunks_beside_a_decoding_request():
    steps, _ = play([Counting(3, 4), Counting(15, 1)])
    assert steps == [[3, 5], [1, 7], [1, 3], [1]]


def test_a_budget_of_one_token():
    assert play([Counting(2, 2), Counting(1, 1)], token_budget=1) == ([[1]] * 4, [0, 1])


def test_a_whole_prompt_waits_for_a_step_that_holds_it():
    steps, _ = play([Counting(3, 2), Counting(8, 1), Counting(1, 1)], whole_prompts=True)
    assert steps == [[3], [1], [8], [1]]


def test_small_requests_do_not_starve_one_that_needs_the_whole_cache():
    _, ended = play(
        [Counting(2, 6), Counting(16, 1), *(Counting(1, 2) for _ in range(9))], num_blocks=4
    )
    assert ended[:2] == [0, 1]


def test_requests_that_each_need_the_whole_cache_end_in_order():
    assert play([Counting(1, 16) for _ in range(6)], num_blocks=4)[1] == list(range(6))
