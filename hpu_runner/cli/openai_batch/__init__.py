"""OpenAI's batch files, in `generate`: their request lines, and their output format."""
