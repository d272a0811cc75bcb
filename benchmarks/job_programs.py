"""Each job as each program runs it, from text to results. Prints the best time in seconds.

python -m benchmarks.job_programs PROGRAM JOB THREADS SCRATCH_FOLDER
"""

import sys
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.text import paragraphs


class Job(NamedTuple):
    title: str
    model: str
    texts: list[str]
    new_tokens: int = 0
    beams: int = 1


def openings(count):
    return [" ".join(text.split()[:16]) for text in paragraphs(count)]


QUERY, WINDOW, BATCH = "When is a variable local to a function?", 512, 16
GERMAN = [f"translate English to German: {text}" for text in openings(8)]
JOBS = {
    "gpt2": Job("GPT-2, 8 prompts, 32 tokens", "openai-community/gpt2", openings(8), 32),
    "beams": Job("GPT-2, 4 beams, 32 tokens", "openai-community/gpt2", openings(1), 32, 4),
    "perplexity": Job("perplexity", "distilbert/distilgpt2", [" ".join(paragraphs(16))]),
    "embed": Job("embed 128 texts", "sentence-transformers/all-MiniLM-L6-v2", paragraphs(128)),
    "rerank": Job("rerank 128 texts", "cross-encoder/ms-marco-MiniLM-L6-v2", paragraphs(128)),
    "t5": Job("T5-small, 8 prompts, 32 tokens", "google-t5/t5-small", GERMAN, 32),
}


def windows(tokens):
    """Those of `Engine.perplexity`, at its default stride."""
    ends = [*range(WINDOW, len(tokens), WINDOW // 2), len(tokens)]
    return [tokens[i * WINDOW // 2 : end] for i, end in enumerate(ends)]


def batches(texts):
    """Sorted by length, so that the peers pad little."""
    ordered = sorted(texts, key=len)
    return [ordered[at : at + BATCH] for at in range(0, len(ordered), BATCH)]


def tokenized(tokenizer, name, texts, **options):
    pairs = ([QUERY] * len(texts), texts) if name == "rerank" else (texts,)
    return tokenizer(*pairs, truncation=name in ("embed", "rerank"), **options)


def ours(name, job, threads, _scratch):
    from hpu_runner import Engine, SamplingParams

    settings = {"dtype": "float32", "enable_prefix_caching": False}
    engine = Engine.from_pretrained(job.model, backend="cpu", threads=threads, **settings)
    if name == "perplexity":
        return lambda: engine.perplexity(job.texts[0], window=WINDOW)
    if name == "embed":
        return lambda: engine.embed(job.texts, truncate=True)
    if name == "rerank":
        return lambda: engine.rerank(QUERY, job.texts, truncate=True)
    params = SamplingParams(max_tokens=job.new_tokens, ignore_eos=True, num_beams=job.beams)
    return lambda: engine.generate(job.texts, params)


def transformers(name, job, threads, _scratch):
    import torch
    import transformers

    torch.set_num_threads(threads)
    architecture = transformers.AutoConfig.from_pretrained(job.model).architectures[0]
    model = getattr(transformers, architecture).from_pretrained(job.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    if not tokenizer.pad_token:
        tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    lengths = {"min_new_tokens": job.new_tokens, "max_new_tokens": job.new_tokens}

    @torch.inference_mode()
    def run():
        if name == "perplexity":
            for window in windows(tokenizer(job.texts[0]).input_ids):
                model(torch.tensor([window]), labels=torch.tensor([window]))
            return
        for texts in batches(job.texts):
            inputs = tokenized(tokenizer, name, texts, padding=True, return_tensors="pt")
            if job.new_tokens:
                model.generate(**inputs, **lengths, num_beams=job.beams, do_sample=False)
            else:
                model(**inputs)

    return run


def ctranslate2(name, job, threads, scratch):
    import ctranslate2 as ct2
    from transformers import AutoTokenizer

    # It has no classifier head, so the reranker is timed by an encoder of the same sizes.
    source = JOBS["embed"].model if name == "rerank" else job.model
    folder = Path(scratch, source.replace("/", "-"))
    if not folder.exists():
        ct2.converters.TransformersConverter(source).convert(str(folder))
    kind = {"t5": ct2.Translator, "embed": ct2.Encoder, "rerank": ct2.Encoder}.get(
        name, ct2.Generator
    )
    model = kind(str(folder), compute_type="float32", inter_threads=1, intra_threads=threads)
    tokenizer, new = AutoTokenizer.from_pretrained(job.model), job.new_tokens

    def run():
        for texts in batches(job.texts):
            ids = tokenized(tokenizer, name, texts).input_ids
            rows = [tokenizer.convert_ids_to_tokens(row) for row in ids]
            if name == "perplexity":
                model.score_batch(windows(rows[0]), max_batch_size=1)
            elif name == "t5":
                model.translate_batch(
                    rows, beam_size=1, min_decoding_length=new, max_decoding_length=new
                )
            elif new:
                model.generate_batch(
                    rows,
                    beam_size=job.beams,
                    min_length=new,
                    max_length=new,
                    include_prompt_in_result=False,
                )
            else:
                model.forward_batch(rows)

    return run


PROGRAMS = {"hpu-runner": ours, "transformers": transformers, "CTranslate2": ctranslate2}


def main(program, name, threads, scratch):
    run, times = PROGRAMS[program](name, JOBS[name], int(threads), scratch), []
    for _ in range(3):  # the first warms up
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    print(min(times[1:]))


if __name__ == "__main__":
    main(*sys.argv[1:])
