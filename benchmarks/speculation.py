"""Decode with speculation against decode without, on `cpu`. See docs/performance.md.

python -m benchmarks.speculation [--llama-cpp BIN --gguf MODEL.gguf --draft-gguf DRAFT.gguf]
"""

import re
import subprocess
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks.contenders import HUGE_PAGES
from benchmarks.speculation_prompts import BATCH, HELD_OUT, TUNING
from hpu_runner import Engine, SamplingParams
from hpu_runner.ops import install_simulator

NGRAM, DRAFT = "ngram", "draft_model"
GREEDY = SamplingParams(max_tokens=96)
# So hot that no draft can guess the tokens.
HOT = GREEDY.replace(temperature=2.5, seed=0, ignore_eos=True)
_TURN_SECONDS = 0.3
_PATH = click.Path(exists=True, path_type=Path)
_LLAMA_CPP_FORMS = {
    NGRAM: [
        "llama-lookup --spec-draft-n-max 15",
        "llama-speculative-simple --spec-type ngram-simple --spec-draft-n-max 15"
        " --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 15",
    ],
    DRAFT: [
        "llama-speculative-simple --spec-type draft-simple --spec-draft-n-max 3",
        "llama-speculative-simple --spec-type draft-simple --spec-draft-n-max 8"
        " --spec-draft-p-min 0.5",
    ],
}


class Case(NamedTuple):
    """Each batch of prompts runs alone."""

    title: str
    batches: list[list[str]]
    params: SamplingParams = GREEDY
    aims_to_gain: bool = True


def cases_of(method, prompts):
    editing, chat, code = ([[each] for each in prompts[kind]] for kind in prompts)
    either = [
        Case("Drafts that fail", chat[:2], HOT, False),
        Case("Chat, 16 sequences", [BATCH], GREEDY.replace(max_tokens=40, ignore_eos=True), False),
    ]
    if method == NGRAM:
        return [
            Case("Editing and quoting", editing),
            Case("Chat", chat[:2], GREEDY, False),
            *either,
        ]
    return [Case("Chat", chat), Case("Code", code), *either]


def chat_of(prompt):
    return [{"role": "user", "content": prompt}]


class Decoding:
    """One batch on one engine, timed from its first token. So a draft model's prefill is timed."""

    def __init__(self, engine, prompts, params):
        self._engine, self._deltas = engine, engine.stream(map(chat_of, prompts), params)
        self.tokens = [[] for _ in prompts]
        self._take(next(self._deltas))
        self._before, self._seconds, self.done = engine.stats(), 0.0, False

    def advance(self):
        began = time.perf_counter()
        while not self.done and time.perf_counter() - began < _TURN_SECONDS:
            self._take(next(self._deltas, None))
        self._seconds += time.perf_counter() - began

    def count(self):
        return sum(len(own) - 1 for own in self.tokens)

    def totals(self):
        since = {key: total - self._before[key] for key, total in self._engine.stats().items()}
        return since | {"seconds": self._seconds, "tokens": self.count()}

    def _take(self, delta):
        self.done = delta is None
        if delta:
            self.tokens[delta.index] += delta.token_ids


def compare(plain, drafting, case):
    """The two take short turns, so that they meet the same noise."""
    without, using = Counter(), Counter()
    for prompts in case.batches:
        runs = [Decoding(engine, prompts, case.params) for engine in (plain, drafting)]
        while going := [run for run in runs if not run.done]:
            min(going, key=Decoding.count).advance()
        if runs[0].tokens != runs[1].tokens:
            raise SystemExit(f"{case.title}: speculation changed the tokens")
        without.update(runs[0].totals())
        using.update(runs[1].totals())
    return without, using


def llama_cpp_rate(command, texts):
    """Tokens a second after the prompt, as the program reports them."""
    tokens = seconds = 0
    for text in texts:
        flags = ["-p", text, "--no-escape", "-n", GREEDY.max_tokens, "--temp", 0, "-c", 1024]
        done = subprocess.run(
            ["env", *(f"{k}={v}" for k, v in HUGE_PAGES.items()), *map(str, command + flags)],
            capture_output=True, text=True, errors="replace", check=True,
        )  # fmt: skip
        count, took = re.search(r"decoded +(\d+) tokens in +([\d.]+)", done.stderr).groups()
        tokens, seconds = tokens + int(count), seconds + float(took)
    return tokens / seconds


@click.command(help=__doc__)
@click.option("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
@click.option("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--quantization", type=click.Choice(["int8", "int4"]))
@click.option("--threads", default=2)
@click.option("--method", "methods", type=click.Choice([NGRAM, DRAFT]), multiple=True)
@click.option("--only", default="", help="The cases whose title has this.")
@click.option("--tuning", is_flag=True, help="Use the prompts that are not held out.")
@click.option("--llama-cpp", type=_PATH, help="Has llama-lookup and llama-speculative-simple.")
@click.option("--gguf", type=_PATH, help="The model, for llama.cpp.")
@click.option("--draft-gguf", type=_PATH, help="The draft model, for llama.cpp.")
def main(model, draft, quantization, threads, methods, only, tuning, llama_cpp, gguf, draft_gguf):
    if llama_cpp and not (gguf and draft_gguf):
        raise click.UsageError("--llama-cpp needs --gguf and --draft-gguf")
    install_simulator()  # before Paddle is imported
    from benchmarks.card.speculation import calculated_gain

    settings = {"backend": "cpu", "threads": threads, "quantization": quantization}
    settings |= {"max_model_len": 1024, "max_num_batched_tokens": 1024}
    settings |= {"enable_prefix_caching": False}
    rows = []
    with Engine.from_pretrained(model, **settings) as plain:
        for method in methods or (NGRAM, DRAFT):
            drafter = (
                {"speculative_model": draft} if method == DRAFT else {"speculative_method": NGRAM}
            )
            with Engine.from_pretrained(model, **settings, **drafter) as drafting:
                for engine in (plain, drafting):
                    engine.generate(["One, two, one, two,"], GREEDY.replace(max_tokens=8))
                for case in cases_of(method, TUNING if tuning else HELD_OUT):
                    if only in case.title:
                        rows.append((method, case, *compare(plain, drafting, case)))
        template = plain._intake.chat_template
        texts = {
            prompt: template.render(chat_of(prompt), GREEDY)
            for _, case, *_ in rows
            for prompt, *_ in case.batches
        }

    def peer(method, case):
        files = ["-m", gguf, "-lm", "none", "-t", threads, "-tb", threads]
        files += ["-md", draft_gguf, "-td", threads, "-tbd", threads] * (method == DRAFT)
        forms = (form.split() for form in _LLAMA_CPP_FORMS[method])
        own = [texts[prompt] for [prompt] in case.batches]
        return max(llama_cpp_rate([llama_cpp / name, *files, *rest], own) for name, *rest in forms)

    print(
        "| Drafts | Case | Tokens/s without | With | Ratio | Accepted "
        "| llama.cpp's, tokens/s | Ratio on a Gaudi, calculated |\n" + "|---" * 8 + "|"
    )
    for method, case, without, using in rows:
        slow, fast = (each["tokens"] / each["seconds"] for each in (without, using))
        cells = [method, case.title, f"{slow:.1f}", f"{fast:.1f}", f"{fast / slow:.2f}"]
        cells.append(f"{using['accepted_tokens']} of {using['draft_tokens']}")
        cells.append(f"{peer(method, case):.1f}" if llama_cpp and case.aims_to_gain else "")
        a_step = (using[key] / using["steps"] for key in ("draft_tokens", "tokens"))
        gains = calculated_gain(method, *a_step) if case.aims_to_gain else None
        cells.append("" if gains is None else "{:.2f} ({:.2f}, {:.2f})".format(*gains))
        print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
