"""Implements speculative decoding. The names in `__all__` are public, for writing a proposer."""

from forerun.speculation.protocol import Context, Draft, Proposer, Verdict

__all__ = ["Context", "Draft", "Proposer", "Verdict"]
