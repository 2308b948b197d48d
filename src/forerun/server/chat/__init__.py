"""Speaks OpenAI's chat completions."""
