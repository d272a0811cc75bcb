"""The runner: from a scheduler's decision to tokens."""
