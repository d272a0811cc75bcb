"""Speculation: where drafts come from. `model_runner/drafts.py` verifies them."""
