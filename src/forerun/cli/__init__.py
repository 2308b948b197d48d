"""Implements the `forerun` command."""
