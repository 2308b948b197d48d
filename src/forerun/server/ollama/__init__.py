"""Speaks Ollama's API."""
