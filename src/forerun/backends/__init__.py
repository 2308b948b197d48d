"""Backends run a model's graph for one step. `platform.py` chooses among them."""
