# One Intel Gaudi card. These limits fix the set of shapes that warmup compiles, so keep them no
# larger than the traffic needs. Tried on the simulator only: add `--backend sim` to do the same.
model: HuggingFaceTB/SmolLM2-135M-Instruct
backend: hpu
dtype: bfloat16
max_model_len: 2048
max_num_seqs: 32
max_num_batched_tokens: 1024
block_size: 128
enable_prefix_caching: true
enable_overlap: true
