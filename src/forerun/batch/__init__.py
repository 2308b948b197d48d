"""Runs batch jobs, which turn a file of prompts into a file of results."""
