"""Speaks OpenAI's completions, which take a raw prompt."""
