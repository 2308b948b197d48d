"""Defines the weight formats, and their layout in panels."""
