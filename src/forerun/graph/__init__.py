"""Turns a graph of plain ops into a verified plan of tasks and events."""
