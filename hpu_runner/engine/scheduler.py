"""Decides each step: first come, first served, within the token budget and the KV cache.

The oldest task is served first and is never preempted, and every task fits the cache alone, so
each one ends.
"""

from __future__ import annotations

import itertools
from collections import OrderedDict
from dataclasses import dataclass, field

from hpu_runner.engine.adapters import AdapterQuota
from hpu_runner.engine.block_pool import BlockPool, empty_prefix
from hpu_runner.engine.block_tables import BlockTables
from hpu_runner.engine.task import Task, TokenRun
from hpu_runner.model_runner.batch import ModelForwardBatch, ModelRunnerOutput, Request

_RUNNER_IDS = itertools.count()  # shared, so that data-parallel schedulers' ids differ


@dataclass(slots=True)
class _NextBatch:
    """The batch that is being put together."""

    budget: int  # tokens left
    joining: list[Request] = field(default_factory=list)
    new_blocks: dict[str, list[list[int]]] = field(default_factory=dict)
    copies: list[tuple[int, int]] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)
    drafts: dict[str, list[int]] = field(default_factory=dict)


class Scheduler:
    """The queue of one replica's tasks, and the maker of its batches.

    `schedule` may be called once more before `update` has the last batch's output, unless the
    scheduler `has_drafts`, or that batch did.

    `whole_prompts` is for models that read a prompt in both directions: it is never split.
    Their prefixes cannot be cached.
    """

    def __init__(
        self,
        pool: BlockPool,
        *,
        max_num_seqs: int,
        token_budget: int,
        prefix_caching: bool,
        whole_prompts: bool = False,
        max_loras: int | None = None,
    ) -> None:
        self.pool = pool
        self.preemptions = 0
        self.prefix_cache_hit_tokens = 0
        self._free_slots = max_num_seqs
        self._token_budget = token_budget
        self._prefix_caching = prefix_caching
        self._whole_prompts = whole_prompts
        self._quota = AdapterQuota(max_loras, patience=max_num_seqs)
        self._slides = pool.retention.slides
        self._waiting: OrderedDict[Task, None] = OrderedDict()
        self._running: dict[Task, None] = {}  # oldest first
        self._joined: dict[str, TokenRun] = {}
        self._leaving: list[str] = []
        self._drafts: dict[str, list[int]] = {}  # the last output's, by runner id

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    @property
    def num_tasks(self) -> int:
        return len(self._waiting) + len(self._running)

    @property
    def has_drafts(self) -> bool:
        return bool(self._drafts)

    def add(self, task: Task) -> None:
        self._waiting[task] = None

    def remove(self, task: Task) -> None:
        """End a task, if it is here."""
        if task in self._running:
            self._stop_running(task)
            task.runs = []
        elif task in self._waiting:
            del self._waiting[task]
            task.runs = []

    def schedule(self) -> ModelForwardBatch | None:
        """The next step, or None if the runner has nothing to do or to learn."""
        batch = _NextBatch(self._token_budget)
        if self._serve_running(batch):
            self._serve_waiting(batch)
        while self._drafts:
            self._serve_drafts(*self._drafts.popitem(), batch)
        if not batch.counts and not self._leaving:
            return None
        leaving, self._leaving = self._leaving, []
        return ModelForwardBatch(
            finished_request_ids=leaving,
            new_requests=batch.joining,
            new_block_ids=batch.new_blocks,
            block_copies=batch.copies,
            num_scheduled_tokens=batch.counts,
            draft_token_ids=batch.drafts,
        )

    def update(self, output: ModelRunnerOutput) -> list[Task]:
        """Give each task its tokens. Returns the tasks that ended, or have some to stream."""
        news, self._drafts = [], dict(output.draft_token_ids)
        for runner_id, sampled in zip(output.req_ids, output.sampled_token_ids, strict=True):
            run = self._joined.get(runner_id)
            if run is None:  # it left while the step was unread
                continue
            task = run.task
            if len(sampled) > 1:
                run.computed += len(sampled) - 1  # its accepted drafts
            successors = task.advance(run, sampled, output, runner_id)
            if successors is None:
                if sampled and task.streams:
                    news.append(task)
            elif successors:
                for successor in successors:
                    self.pool.hold(successor.blocks.held(self.pool))
                self._release(task)
                task.runs = successors
            else:
                self.remove(task)
                news.append(task)
        return news

    def _serve_running(self, batch: _NextBatch) -> bool:
        """Returns whether every running task got all that it wanted."""
        preemptions = self.preemptions
        for task in list(self._running):
            if task not in self._running:
                break  # preempted just now, like all after it
            for run in task.runs:
                if not self._serve(run, batch):
                    return False
        return self.preemptions == preemptions

    def _serve_waiting(self, batch: _NextBatch) -> None:
        while self._waiting:
            oldest, task = next(iter(self._waiting)), self._quota.pick(self._waiting, self._running)
            if task is None:
                return
            least = len(task.request.prompt_token_ids) if self._whole_prompts else 1
            if batch.budget < least or task.width > self._free_slots or not self._admit(task):
                return
            self._quota.note_admitted(was_oldest=task is oldest)
            if not all(self._serve(run, batch) for run in task.runs):
                return

    def _serve(self, run: TokenRun, batch: _NextBatch) -> bool:
        """Put the run's next tokens in the batch. Returns whether it got all that it wanted."""
        start, known, size = run.computed, len(run.tokens), self.pool.block_size
        wanted = known - start
        if not wanted:  # its newest token is still on the device
            if known + 1 >= run.max_len:
                return True
            wanted = 1
        count = min(wanted, batch.budget)
        if not count or (
            self._whole_prompts and start + count < len(run.task.request.prompt_token_ids)
        ):
            return False
        blocks = run.blocks
        if start + count > blocks.room or (self._slides and start >= blocks.slid_to + size):
            self._move_blocks(run, start + count, batch)
            if not (count := min(count, blocks.room - start)):
                return False
        if run.runner_id is None:
            if not self._own_open_block(run, batch):
                return False
            run.runner_id = self._join(run, batch)
        batch.counts[run.runner_id] = count
        batch.budget -= count
        run.computed = start + count
        if self._prefix_caching and run.computed >= (blocks.cached + 1) * size:
            # Before they are filled, so that a later task in this very step can share them.
            blocks.cache(self.pool, run.tokens, min(run.computed, known, run.task.cacheable))
        return count == wanted

    def _serve_drafts(self, runner_id: str, drafts: list[int], batch: _NextBatch) -> None:
        """Drafts get only the tokens and the blocks that are left over."""
        if runner_id not in batch.counts:
            return
        run, pool = self._joined[runner_id], self.pool
        blocks, start = run.blocks, run.computed
        count = min(len(drafts), batch.budget, run.max_len - 1 - start)
        columns = min(blocks.lacking(pool, start + count), pool.num_free // len(blocks.tables))
        if columns > 0:
            added = batch.new_blocks.setdefault(runner_id, [[] for _ in blocks.tables])
            for table, new in zip(added, blocks.grow(pool, columns), strict=True):
                table += new
        if (count := min(count, blocks.room - start)) > 0:
            batch.drafts[runner_id] = drafts[:count]
            batch.counts[runner_id] += count
            batch.budget -= count

    def _move_blocks(self, run: TokenRun, end: int, batch: _NextBatch) -> None:
        """Give back the blocks that have left a window, and take those up to `end`, or some."""
        blocks, pool = run.blocks, self.pool
        if self._slides:
            blocks.slide(pool, run.computed)
        if end > blocks.room:
            columns, groups = blocks.lacking(pool, end), len(blocks.tables)
            if not self._make_room(run.task, columns * groups):
                columns = pool.num_free // groups
            added = blocks.grow(pool, columns)
            if columns and run.runner_id is not None:
                batch.new_blocks[run.runner_id] = added

    def _join(self, run: TokenRun, batch: _NextBatch) -> str:
        runner_id, request = str(next(_RUNNER_IDS)), run.task.request
        self._joined[runner_id] = run
        batch.joining.append(
            Request(
                runner_id,
                request.prompt_token_ids,
                request.sampling_params,
                run.blocks.copy().tables,
                output_token_ids=run.tokens[len(request.prompt_token_ids) :],
                num_computed_tokens=run.computed,
                token_type_ids=request.token_type_ids,
            )
        )
        return runner_id

    def _own_open_block(self, run: TokenRun, batch: _NextBatch) -> bool:
        """Copy on write: beams share a half-filled block until one of them adds to it."""
        column, filled = divmod(run.computed, self.pool.block_size)
        for table in run.blocks.tables if filled else ():
            shared = table[column]
            if self.pool.is_shared(shared):
                if not self._make_room(run.task, 1):
                    return False
                table[column] = self.pool.allocate()
                batch.copies.append((shared, table[column]))
                self.pool.release([shared])
        return True

    def _admit(self, task: Task) -> bool:
        """Start the task, if the blocks are free that it takes to run all the tokens it has."""
        pool, (first, *others) = self.pool, task.runs
        limit = task.reusable_tokens(first) if self._prefix_caching else 0
        start = empty_prefix(task.lora)
        tables, prefix = pool.find_prefix(first.tokens, limit, start)
        found = len(tables[0]) * pool.block_size
        cached = BlockTables(tables, found, found, len(tables[0]), prefix)
        hits = cached.held(pool)
        shares = [self._blocks_in_common(first, run) for run in others]
        total = sum(pool.retention.blocks_for(len(r.tokens), self._token_budget) for r in task.runs)
        needed = total - sum(shares) - len(hits) + pool.count_idle(hits)
        if min(needed, pool.num_blocks) > pool.num_free:  # alone, it makes do with shorter chunks
            return False

        self._give_blocks(first, cached)
        for run, count in zip(others, shares, strict=True):
            common = [table[:count] for table in first.blocks.tables]
            self._give_blocks(run, BlockTables(common, room=count * pool.block_size, prefix=start))
        del self._waiting[task]
        self._running[task] = None
        self._free_slots -= task.width
        self.prefix_cache_hit_tokens += first.computed
        task.resume(first.computed)
        return True

    def _blocks_in_common(self, first: TokenRun, other: TokenRun) -> int:
        """Preempted beams share their start again: the first recomputes it for all."""
        if self._slides:  # the first has yet to take those blocks
            return 0
        pairs = enumerate(zip(first.tokens, other.tokens, strict=True))
        blocks = next(at for at, (a, b) in pairs if a != b) // self.pool.block_size
        splits_prompt = blocks * self.pool.block_size < len(first.task.request.prompt_token_ids)
        return 0 if self._whole_prompts and splits_prompt else blocks

    def _give_blocks(self, run: TokenRun, shared: BlockTables) -> None:
        """Those for all its tokens. Under a window, it takes them a chunk at a time instead."""
        self.pool.hold(shared.held(self.pool))
        run.blocks, run.computed = shared, shared.room
        if not self._slides:
            shared.grow(self.pool, shared.lacking(self.pool, len(run.tokens)))

    def _make_room(self, task: Task, blocks: int) -> bool:
        """Preempt younger tasks until this many blocks are free. None is in the batch yet."""
        while self.pool.num_free < blocks:
            youngest = next(reversed(self._running))
            if youngest is task:
                return False
            self._stop_running(youngest)
            self._waiting[youngest] = None
            self._waiting.move_to_end(youngest, last=False)
            self.preemptions += 1
        return True

    def _stop_running(self, task: Task) -> None:
        del self._running[task]
        self._free_slots += task.width
        self._release(task)

    def _release(self, task: Task) -> None:
        for run in task.runs:
            if run.runner_id is not None:
                del self._joined[run.runner_id]
                self._leaving.append(run.runner_id)
            self.pool.release(run.blocks.held(self.pool))
            run.runner_id, run.blocks = None, BlockTables()
