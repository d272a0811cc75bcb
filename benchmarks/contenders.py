"""How to get one measurement out of each program: a fresh process, a warm-up, the best of a few."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.workloads import STREAM_BUDGET, WORKLOADS, stream_of

US = "hpu-runner"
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
        if self.llama_cpp and batched:
            for kind in ("f16", "bf16") if width == 16 else ("q8_0",):
                if (file := models / f"{kind}.gguf").exists():
                    yield f"llama.cpp {kind}", partial(self._llama_cpp, file, workload)
        if self.openvino:
            folder = models / ("ov-bf16" if width == 16 else "ov-int8")
            run = partial(self._python_peer, self.openvino, "openvino", folder, workload)
            yield "OpenVINO", run
            yield "OpenVINO f16 KV", partial(run, "f16")
        if self.ctranslate2 and batched and width == 8:
            peer = (self.ctranslate2, "ctranslate2", models / "ct2-int8", workload)
            yield "CTranslate2", partial(self._python_peer, *peer)

    def _output(self, *command: object) -> str:
        environment = os.environ | (_HOLD_TO_AVX2 if self.avx2 else {})
        done = subprocess.run([*map(str, command)], capture_output=True, text=True, env=environment)
        if done.returncode:
            raise SystemExit(f"{command} failed:\n{done.stderr[-2000:]}")
        return done.stdout

    def _ours(self, workload: str, width: int) -> float:
        work = WORKLOADS[workload]
        bench = [sys.executable, "-m", "hpu_runner", "bench", "--json", "--backend", "cpu"]
        bench += ["--model", self.model, "--dtype", "bfloat16", "--threads", self.threads]
        bench += ["--quantization", "int8"] if width == 8 else []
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

    def _llama_cpp(self, file: Path, workload: str) -> float:
        work = WORKLOADS[workload]
        lines = self._output(
            *(self.llama_cpp / "llama-batched-bench", "-m", file, "--output-format", "jsonl"),
            *("-t", self.threads, "-tb", self.threads),
            *("-c", work.batch * max(work.prompt_len + 2 * work.new_tokens, 512)),
            *("-npp", work.prompt_len, "-ntg", work.new_tokens),
            *("-npl", ",".join([str(work.batch)] * self.repeat)),
        )
        key = "speed_tg" if work.phase == "decode" else "speed_pp"
        # It prints nan for a phase that did not run, which is not JSON.
        rows = [line.replace("-nan", "0").replace("nan", "0") for line in lines.splitlines()]
        return max(json.loads(row)[key] for row in rows if row.startswith("{"))

    def _python_peer(
        self, python: Path, peer: str, folder: Path, workload: str, *more: str
    ) -> float:
        arguments = (peer, folder, workload, self.threads, self.repeat, *more)
        return float(self._output(python, "-m", "benchmarks.python_peers", *arguments).split()[-1])
