"""Throughput through vLLM's OpenAI server, as a ratio to the standalone engine's in the same run.

    .venv-vllm/bin/python -m benchmarks.vllm_throughput [flags for vllm serve]

Each round gives both the same fresh random prompts, all at once, and times them to the last token.
The rounds alternate, so that a noisy neighbour slows both alike. The client is on this machine too.
"""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp
import numpy as np

from hpu_runner import Engine, SamplingParams
from tests.vllm.servers import MODEL_NAME, serve


async def ask(session, url, prompt, new_tokens, stream):
    """The answer's bytes, unparsed: the client's work comes out of the server's cores."""
    body = {
        "model": MODEL_NAME,
        "prompt": prompt,
        "max_tokens": new_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "return_token_ids": True,
        "stream": stream,
    }
    async with session.post(f"{url}/v1/completions", json=body, raise_for_status=True) as response:
        return await response.text()


async def ask_all(url, prompts, new_tokens, stream):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        return await asyncio.gather(*(ask(session, url, p, new_tokens, stream) for p in prompts))


def tokens_in(answer):
    events = [line.removeprefix("data: ") for line in answer.split("\n")]
    choices = [json.loads(event)["choices"][0] for event in events if event.startswith("{")]
    return [token for choice in choices for token in choice["token_ids"]]


def one_round(engine, server, prompts, new_tokens, stream):
    """Seconds alone, and through vLLM."""
    began = time.perf_counter()
    results = engine.generate(prompts, SamplingParams(max_tokens=new_tokens, ignore_eos=True))
    middle = time.perf_counter()
    answers = asyncio.run(ask_all(server.url, prompts, new_tokens, stream))
    ended = time.perf_counter()
    if [tokens_in(answer) for answer in answers] != [result.token_ids for result in results]:
        raise SystemExit("vLLM's tokens differ from the standalone engine's")
    return middle - began, ended - middle


def measure(engine, server, options, stream, random):
    def fresh_round(new_tokens):
        prompts = random.integers(1000, 20000, (options.concurrency, options.prompt_len))
        return one_round(engine, server, prompts.tolist(), new_tokens, stream)

    fresh_round(4)
    rounds = [fresh_round(options.new_tokens) for _ in range(options.rounds)]
    alone, served = map(statistics.median, zip(*rounds, strict=True))
    tokens = options.concurrency * options.new_tokens
    ratios = sorted(round(a / s, 3) for a, s in rounds)
    return {
        "stream": stream,
        "standalone_tokens_per_s": round(tokens / alone, 1),
        "vllm_tokens_per_s": round(tokens / served, 1),
        "ratio": statistics.median(ratios),
        "ratio_by_round": ratios,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--concurrency", type=int, default=16)
    parser.add_argument("--prompt-len", type=int, default=64)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    options, flags = parser.parse_known_args()
    limits = {
        "max_num_seqs": options.concurrency,
        "max_num_batched_tokens": 512,
        "max_model_len": options.prompt_len + options.new_tokens,
    }
    flags += [f"--{key.replace('_', '-')}={value}" for key, value in limits.items()]
    random = np.random.default_rng(0)
    with (
        tempfile.TemporaryDirectory() as scratch,
        serve(options.model, Path(scratch) / "log", *flags) as server,
        Engine.from_pretrained(options.model, backend="cpu", **limits) as engine,
    ):
        for stream in (False, True):
            print(json.dumps(measure(engine, server, options, stream, random)), flush=True)


if __name__ == "__main__":
    main()
