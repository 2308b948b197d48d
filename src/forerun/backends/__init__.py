"""Backends run a model's graph for one step. `target.py` chooses among them."""
