"""OpenAI's batch files, in `generate` and `embed`: their request lines, and their output format."""
