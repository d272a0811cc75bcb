"""Adapters for serving engines. The core imports none of them, nor any engine."""

from hpu_runner import environment

BACKEND_VARIABLE = environment.BACKEND.name


def chosen_backend() -> str:
    """Empty unless the user has asked for this runner."""
    return (environment.BACKEND.read() or "").strip()
