"""Measuring speed, and comparing answers with those of transformers."""
