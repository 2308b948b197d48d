"""Trains speculators."""
