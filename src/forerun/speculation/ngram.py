"""Implements prompt lookup, which drafts what followed the last few tokens the last time."""

import sys
from collections.abc import Sequence

from forerun.arithmetic import ceil_div
from forerun.speculation.protocol import Context, Draft, Proposer


class NgramProposer(Proposer):
    """Drafts by prompt lookup. A sequence is a string with a character a token, for `rfind`."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._shortest, self._longest = shortest, longest
        self._texts: dict[Context, str] = {}

    def propose(self, contexts: Sequence[Context], limits: Sequence[int]) -> list[Draft]:
        return list(map(self._draft, contexts, limits))

    def release(self, context: Context) -> None:
        self._texts.pop(context, None)

    def _draft(self, context: Context, limit: int) -> Draft:
        tokens, text = context.tokens, self._texts.get(context, "")
        text += "".join([chr(token % sys.maxunicode) for token in tokens[len(text) :]])
        self._texts[context] = text
        matched, follows = self._longest_match(text)
        if not (matched and limit):
            return Draft(())
        # A match near the end is a loop, and goes on round it.
        period = tokens[follows : follows + limit]
        drafted = (period * ceil_div(limit, len(period)))[:limit]
        return Draft(drafted, [run / (run + 2.5) for run in range(matched, matched + limit)])

    def _longest_match(self, text: str) -> tuple[int, int]:
        """Returns the longest match's length, and the position after its latest occurrence."""
        matched, follows = 0, len(text) - 1
        length = self._shortest
        while length <= min(self._longest, len(text) - 1):
            begin = text.rfind(text[-length:], 0, follows)
            if begin < 0:
                break
            matched, follows = length, begin + length
            length += 1
        return matched, follows
