"""Finds, downloads and reads model files."""
