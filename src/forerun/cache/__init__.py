"""Keeps the memory of sequences: pages of the KV cache, recurrent states, and their prefixes."""
