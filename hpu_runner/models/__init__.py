"""Checkpoint loading, and a short file per architecture."""
