"""Adapters for serving engines. The core imports none of them, nor any engine."""

import os

BACKEND_VARIABLE = "HPU_RUNNER_BACKEND"


def chosen_backend() -> str:
    """Empty unless the user has asked for this runner."""
    return os.environ.get(BACKEND_VARIABLE, "").strip()
