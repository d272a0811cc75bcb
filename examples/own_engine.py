"""A whole engine: continuous batching and chunked prefill, over blocks that it hands out itself."""

import sys

from tokenizers import Tokenizer

from hpu_runner import ModelForwardBatch, ModelRunner, Request, RunnerConfig, SamplingParams


def generate(runner: ModelRunner, prompts: list[list[int]], params: SamplingParams):
    """Yields (the prompt's index, its next token)."""
    config = runner.config
    each = -(-config.max_model_len // config.block_size)  # blocks, so that none is ever preempted
    free = [range(i * each, (i + 1) * each) for i in range(config.num_blocks // each)]
    waiting = [Request(str(index), prompt, params) for index, prompt in enumerate(prompts)]
    running, to_run = {}, {}  # by id: the request, and how many of its tokens have yet to run
    while running or waiting:
        joining, scheduled, budget = [], {}, config.max_num_batched_tokens
        while waiting and len(running) < config.max_num_seqs and free:
            request = waiting.pop(0)
            request.block_tables = free.pop()
            running[request.request_id] = request
            to_run[request.request_id] = len(request.prompt_token_ids)
            joining.append(request)
        for name in running:
            if count := min(to_run[name], budget):
                scheduled[name] = count
                budget -= count

        batch = ModelForwardBatch(new_requests=joining, num_scheduled_tokens=scheduled)
        out = runner.execute_model(batch)
        for name, tokens in zip(out.req_ids, out.sampled_token_ids, strict=True):
            to_run[name] += len(tokens) - scheduled[name]
            yield from ((int(name), token) for token in tokens)
        for name in out.finish_reasons:  # the runner has dropped these
            free.append(running.pop(name).block_tables)


if __name__ == "__main__":
    model, *texts = sys.argv[1:]
    runner = ModelRunner.from_config(RunnerConfig(model=model, max_model_len=256))
    tokenizer = Tokenizer.from_file(str(runner.model_folder / "tokenizer.json"))
    answers = [[] for _ in texts]
    prompts = [tokenizer.encode(text).ids for text in texts]
    for index, token in generate(runner, prompts, SamplingParams(max_tokens=24)):
        answers[index].append(token)
    print(*tokenizer.decode_batch(answers), sep="\n")
    runner.close()
