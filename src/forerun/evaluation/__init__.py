"""Measures speed, and compares answers with those of transformers."""
