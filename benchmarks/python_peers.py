"""Time OpenVINO GenAI or CTranslate2, in that peer's own environment. Prints tokens a second.

python -m benchmarks.python_peers PEER FOLDER WORKLOAD THREADS REPEAT [KV_PRECISION]
"""

import json
import os
import sys
import time
from pathlib import Path

from benchmarks.workloads import STREAM_BUDGET, WORKLOADS, random_prompt, stream_of


def openvino(folder, threads, work, kv_precision=None):
    import numpy as np
    import openvino as ov
    import openvino_genai as genai

    settings = {"INFERENCE_NUM_THREADS": threads}
    if kv_precision:
        settings["KV_CACHE_PRECISION"] = kv_precision
    if os.environ.get("ONEDNN_MAX_CPU_ISA") == "AVX2":  # it would still ask for bfloat16 and VNNI
        settings |= {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}

    def exactly(count):
        return genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)

    def tensor(rows):
        return ov.Tensor(np.array(rows, np.int64))

    def run_batch(prompts, steps):
        inputs = genai.TokenizedInputs(tensor(prompts), tensor(np.ones_like(prompts)))
        began = time.perf_counter() * 1000
        stamps = pipeline.generate(inputs, exactly(steps + 1)).perf_metrics.raw_metrics
        times = stamps.m_new_token_times  # ms on the same clock, one for each step of the engine
        return (times[-1 - steps] - began) / 1000, (times[-1] - times[-1 - steps]) / 1000

    def run_stream(requests):
        pipeline.generate([tensor([p]) for p, _ in requests], [exactly(n) for _, n in requests])

    if work.phase != "stream":
        pipeline = genai.LLMPipeline(folder, "CPU", **settings)
        return run_batch
    scheduling = genai.SchedulerConfig()
    scheduling.max_num_batched_tokens, scheduling.max_num_seqs = STREAM_BUDGET, work.batch
    scheduling.cache_size = 1
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduling, "CPU", settings)
    return run_stream


def ctranslate2(folder, threads, work):
    from ctranslate2 import Generator

    generator = Generator(folder, compute_type="int8", inter_threads=1, intra_threads=threads)
    vocabulary = json.loads(Path(folder, "vocabulary.json").read_bytes())

    def run_batch(prompts, steps):
        stamps, began = [], time.perf_counter()
        generator.generate_batch(
            [[vocabulary[token] for token in prompt] for prompt in prompts],
            max_length=steps + 1,
            min_length=steps + 1,
            include_prompt_in_result=False,
            callback=lambda _: stamps.append(time.perf_counter()),
        )
        first = stamps[len(prompts) - 1]
        return first - began, stamps[-1] - first

    return run_batch


def tokens_per_s(run, work, steps):
    if work.phase == "stream":
        requests, began = stream_of(work), time.perf_counter()
        run(requests)
        return sum(count for _, count in requests) / (time.perf_counter() - began)
    prefill, decode = run([random_prompt(work.prompt_len) for _ in range(work.batch)], steps)
    return work.batch * (steps / decode if steps else work.prompt_len / prefill)


def main(peer, folder, workload, threads, repeat, *options):
    work = WORKLOADS[workload]
    run = {"openvino": openvino, "ctranslate2": ctranslate2}[peer](
        folder, int(threads), work, *options
    )
    tokens_per_s(run, work._replace(prompt_len=min(work.prompt_len, 512)), min(work.new_tokens, 4))
    print(max(tokens_per_s(run, work, work.new_tokens) for _ in range(int(repeat))))


if __name__ == "__main__":
    main(*sys.argv[1:])
