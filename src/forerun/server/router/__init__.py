"""Serves many models. Each runs in a worker process, so that its crash harms no other."""
