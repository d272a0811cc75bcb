"""Made-up profiles, written as the documented formats and not by the code under test."""

import json

STAGES = [
    "_prepare_inputs",
    "Model",
    "RebuildPadding",
    "ComputeLogits",
    "Sampler",
    "PostProcessing",
]
LIMITS = {
    "max_model_len": 1024,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 512,
    "block_size": 16,
}
USUAL_MS = dict(zip(STAGES, [0.2, 8.0, 0.1, 1.0, 0.5, 0.2], strict=True))  # 10 in all


def record(real=(0, 0, 4, 16), padded=None, ms=None, **other):
    padded, stages = padded or real, USUAL_MS | (ms or {})
    return {
        "version": 1,
        "kind": "decode" if not real[0] else "mixed" if real[2] else "prefill",
        "wall_ms": sum(stages.values()),
        "stages_ms": stages,
        "real": real,
        "padded": padded,
        "block_lists": [padded[1], padded[3]],
        "output_rows": [4, 4],
        "running": 4,
        "kv_blocks": [16, 64],
        "new_shape": False,
        "warmup": False,
        "sync": True,
        "overlapped": False,
        "pid": 7,
        "rank": 0,
        "world_size": 1,
        "limits": LIMITS,
    } | other


def write_records(path, records, gap_ms=0):
    clock, lines = 1.79e9, []
    for number, entry in enumerate(records):
        lines.append(json.dumps({"step": number, "time": clock} | entry) + "\n")
        clock += (entry["wall_ms"] + gap_ms) / 1000
    path.write_text("".join(lines))
    return path


def read_records(log):
    return [json.loads(line) for line in log.with_name(f"{log.name}.jsonl").open()]


def fastdeploy_step(pid=311, model=18.5, prompt=0, rows=4, warmup=False):
    """The lines of one step of FastDeploy's HPU runner. Its stages take 4.5 ms besides `model`."""
    tokens = f", BT={prompt + rows}"
    encoder, decoder = [prompt // 128 or 1] * 2, [16, rows] if rows else [1, 1]
    messages = [
        f"_prepare_inputs time(ms): 1.0{tokens}",
        *(
            f"Model execution time(ms): {model}{tokens}, block_list_{part}_shape=[{blocks}], "
            f"block_indices_{part}_shape=[{indices}]"
            for part, (blocks, indices) in (("encoder", encoder), ("decoder", decoder))
        ),
        f"RebuildPadding execution time(ms): 0.25{tokens}",
        f"ComputeLogits execution time(ms): 0.5{tokens}",
        f"Sampler execution time(ms): 1.25{tokens}",
        "post_process_hpu::update_inputs_v3 execution time(ms): 0.5",
        *["post_process_hpu::save_output execution time(ms): 2.384185791015625e-04"] * (not warmup),
        f"PostProcessHpu execution time(ms): 0.75{tokens}",
        f"PostProcessing execution time(ms): 3.0{tokens}",
        f"StepPaddle execution time(ms): 0.5{tokens}",
    ]
    prefix = f"INFO     2026-03-01 09:30:00,123 {pid:<5} hpu_model_runner.py[line:1555]"
    return [f"{prefix} {message}\n" for message in messages]
