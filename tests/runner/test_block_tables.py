"""A block table for each cache group, driven as vLLM drives its hybrid groups."""

from dataclasses import replace

import pytest

from hpu_runner import ModelForwardBatch, ModelRunner, RequestError, RunnerConfig
from hpu_runner.model_runner.retention import Retention
from tests.support.driving import SMALL, finish, make_runner, prompt_of, request, step, tokens_of
from tests.support.windows import write_windowed

TABLES = [[1, 2, 3], [4, 5, 6], [7, 8, 9]]  # blocks of 8, and the last two have a window of 9


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_windowed("gemma2", tmp_path_factory.mktemp("gemma2"), window=9)


@pytest.fixture
def runner(folder):
    return ModelRunner.from_config(RunnerConfig(model=folder, **SMALL), table_per_group=True)


def test_one_table_keeps_every_position_in_blocks_of_all_layers(folder, runner):
    plain = make_runner(folder)
    assert (plain.cache_windows, runner.cache_windows) == ((None,), (None, 9, 9))
    assert plain.block_bytes == 3 * runner.block_bytes
    alone = finish(plain, request("a", prompt_of(11), max_tokens=1)).tokens
    finish(plain, request("long", [*prompt_of(8), *prompt_of(60, 1)]))
    assert plain.forward_meta.decode.blocks[1].block_list.tolist() == [8, 9]
    late = replace(request("a", prompt_of(11), [0, 20], max_tokens=1), num_computed_tokens=8)
    assert finish(plain, late).tokens == alone


def test_a_window_as_long_as_the_context_is_none(folder):
    config = RunnerConfig(model=folder, **SMALL | {"max_model_len": 9})
    assert ModelRunner(config, table_per_group=True).cache_windows == (None,)


def test_a_block_is_anyones_once_it_has_left_the_window(folder, runner):
    wanted = finish(make_runner(folder), request("a", prompt_of(20), logprobs=0)).logprobs["a"]
    step(runner, request("a", prompt_of(20), TABLES, logprobs=0), a=15)
    other = request("b", prompt_of(5, 1), [[4], [11], [12]], max_tokens=1)
    with pytest.raises(RequestError, match="what request 'a' has in block 4"):
        step(runner, other, a=1, b=5)  # position 15 sees 7
    step(runner, a=1)
    step(runner, other, a=1, b=5)
    runner.execute_model(ModelForwardBatch(new_block_ids={"a": ([7], [4], [10])}))
    assert finish(runner).logprobs["a"] == wanted


def test_ids_before_the_window_are_never_read(runner):
    first = tokens_of(step(runner, request("a", prompt_of(20), TABLES, max_tokens=1), a=20))
    runner.backend.fill_blocks([0, 4, 7], float("nan"))
    hit = request("a", prompt_of(20), [[1, 2, 10], [0, 5, 11], [0, 8, 12]])
    assert tokens_of(step(runner, replace(hit, num_computed_tokens=16), a=4)) == first
    views = runner.forward_meta.prefill.blocks
    assert [view.block_list.tolist() for view in views] == [[1, 2, 10], [5, 11], [8, 12]]
    # A list may name a running request again, with other ids where they are stale.
    more = replace(hit, block_tables=[[1, 2, 10, 13], [9, 5, 11, 14], [9, 8, 12, 15]])
    assert len(finish(runner, more).tokens["a"]) == 7


@pytest.mark.parametrize(
    ("tables", "reason"),
    [
        ([10, 11, 12], "3 lists of one length"),
        ([[10], [11]], "3 lists of one length"),
        ([[10], [11], [12, 13]], "3 lists of one length"),
        ([[10], 11, [12]], "must be whole numbers"),
        ([[10], [11], [64]], "block 64 does not exist"),
        ([[10], [11], [10]], "block 10 is in its table twice"),
        ([[10], [7], [4]], "what request 'a' has in block 7"),  # its text, but of other layers
    ],
)
def test_wrong_tables_are_refused(runner, tables, reason):
    step(runner, request("a", prompt_of(5), TABLES), a=5)
    with pytest.raises(RequestError, match=reason):
        step(runner, request("b", prompt_of(5), tables), b=5)


@pytest.mark.parametrize("size", [1, 3, 4])
@pytest.mark.parametrize("window", [1, 2, 4, 5, 9])
def test_the_count_of_blocks_is_the_most_that_a_step_touches(size, window):
    retention = Retention(size, (window,))
    for chunk in (1, 2, 7):
        seen = (range(max(at - window + 1, 0), at + chunk) for at in range(40))
        most = max(len({position // size for position in positions}) for positions in seen)
        assert retention.blocks_for(100, chunk) == most
