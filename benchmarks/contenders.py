"""How to get one measurement out of each program: a fresh process, a warm-up, the best of a few."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.workloads import QUANTIZATIONS, STREAM_BUDGET, WORKLOADS, stream_of

US = "hpu-runner"
_GGUF_KINDS = {16: ("f16", "bf16"), 8: ("q8_0",), 4: ("q4_0", "q4_k_m")}
_OPENVINO_FOLDERS = {16: "ov-fp16", 8: "ov-int8", 4: "ov-int4"}
# Our weights lie on huge pages. This gives them to whatever the peers allocate.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
# llama.cpp has no such switch: it needs a build of its own.
_HOLD_TO_AVX2 = {
    "HPU_RUNNER_CPU_ISA": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "CT2_FORCE_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


@dataclass(frozen=True)
class Contenders:
    model: str
    peer_models: Path | None
    llama_cpp: Path | None
    ik_llama_cpp: Path | None
    openvino: Path | None
    ctranslate2: Path | None
    threads: int
    repeat: int
    avx2: bool

    def of(self, workload: str, width: int) -> Iterator[tuple[str, Callable[[], float]]]:
        """Each program that is installed and can run this, in each form worth trying."""
        yield US, partial(self._ours, workload, width)
        if not (models := self.peer_models):
            return
        batched = WORKLOADS[workload].phase != "stream"
        # Both read their weights into memory, and repack them where they can.
        forks = {
            "llama.cpp": (self.llama_cpp, ("-lm", "none")),
            "ik_llama.cpp": (self.ik_llama_cpp, ("-rtr",)),
        }
        for (name, (folder, flags)), kind in itertools.product(forks.items(), _GGUF_KINDS[width]):
            if folder and batched and (file := models / f"{kind}.gguf").exists():
                yield f"{name} {kind}", partial(self._llama_cpp, folder, flags, file, workload)
        if self.openvino:
            folder = models / _OPENVINO_FOLDERS[width]
            run = partial(self._python_peer, self.openvino, "openvino", folder, workload)
            yield "OpenVINO", run
            yield "OpenVINO f16 KV", partial(run, "f16")
        if self.ctranslate2 and batched and width == 8:
            peer = (self.ctranslate2, "ctranslate2", models / "ct2-int8", workload)
            yield "CTranslate2", partial(self._python_peer, *peer)

    def _output(self, *command: object, with_log: bool = False) -> str:
        environment = os.environ | HUGE_PAGES | (_HOLD_TO_AVX2 if self.avx2 else {})
        done = subprocess.run([*map(str, command)], capture_output=True, text=True, env=environment)
        if done.returncode:
            raise SystemExit(f"{command} failed:\n{done.stderr[-2000:]}")
        return done.stdout + done.stderr * with_log

    def _ours(self, workload: str, width: int) -> float:
        work = WORKLOADS[workload]
        bench = [sys.executable, "-m", "hpu_runner", "bench", "--json", "--backend", "cpu"]
        bench += ["--model", self.model, "--dtype", "bfloat16", "--threads", self.threads]
        bench += ["--quantization", QUANTIZATIONS[width]] if QUANTIZATIONS[width] else []
        if work.phase != "stream":
            bench += ["--batch", work.batch, "--prompt-len", work.prompt_len]
            bench += ["--new-tokens", work.new_tokens, "--repeat", self.repeat]
            return json.loads(self._output(*bench))[f"{work.phase}_tokens_per_s"]
        with tempfile.NamedTemporaryFile("w") as file:
            for prompt, count in stream_of(work):
                print(json.dumps({"prompt_token_ids": prompt, "max_tokens": count}), file=file)
            file.flush()
            bench += ["--workload", file.name, "--ignore-eos", "--max-num-seqs", work.batch]
            bench += ["--max-num-batched-tokens", STREAM_BUDGET]
            runs = (json.loads(self._output(*bench)) for _ in range(self.repeat))
            return max(run["output_tokens_per_s"] for run in runs)

    def _llama_cpp(self, folder: Path, flags: tuple[str, ...], file: Path, workload: str) -> float:
        work = WORKLOADS[workload]
        lines = self._output(
            *(folder / "llama-batched-bench", "-m", file, *flags),
            *("-t", self.threads, "-tb", self.threads),
            *("-c", max(work.batch * (work.prompt_len + 2 * work.new_tokens), 512)),
            *("-npp", work.prompt_len, "-ntg", work.new_tokens),
            *("-npl", ",".join([str(work.batch)] * self.repeat)),
            with_log=True,  # where ik_llama.cpp prints its table
        )
        heading, _, *rows = (
            [cell.strip() for cell in line.split("|")]
            for line in lines.splitlines()
            if line.startswith("|")
        )
        column = heading.index("S_TG t/s" if work.phase == "decode" else "S_PP t/s")
        return max(float(row[column]) for row in rows)

    def _python_peer(
        self, python: Path, peer: str, folder: Path, workload: str, *more: str
    ) -> float:
        arguments = (peer, folder, workload, self.threads, self.repeat, *more)
        return float(self._output(python, "-m", "benchmarks.python_peers", *arguments).split()[-1])
