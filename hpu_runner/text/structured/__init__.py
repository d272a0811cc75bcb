"""Structured output: compiles a request's constraint, and follows it with a bitmask a token."""
