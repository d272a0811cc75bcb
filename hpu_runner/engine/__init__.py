"""The standalone engine: a scheduler, a block pool and a tokenizer around the runner."""
