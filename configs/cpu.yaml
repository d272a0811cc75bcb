# A laptop or a CPU server. A flag beats any line here; docs/configuration.md has every key.
model: HuggingFaceTB/SmolLM2-135M-Instruct
backend: cpu
dtype: auto
# quantization: int8
max_num_seqs: 16
# max_num_batched_tokens: 512
block_size: 16
enable_prefix_caching: true
