"""Holds the helpers that vLLM's scripts import, under the names that they have there."""
