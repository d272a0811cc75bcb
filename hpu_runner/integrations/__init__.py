"""Adapters for serving engines. The core imports none of them, nor any engine."""
