"""Training speculators."""
