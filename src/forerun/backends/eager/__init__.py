"""Runs a graph op by op, each on the reference or on a tuned kernel, wherever that is."""
