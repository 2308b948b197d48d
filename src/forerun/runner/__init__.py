"""Holds one loaded model: its weights, backend and pages."""
