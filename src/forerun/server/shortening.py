"""Drops the oldest messages of a conversation that is too long, for a client that asks for that."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import takewhile

from forerun.engine import Prompt
from forerun.errors import PromptTooLongError
from forerun.server.conversation import Json


def shortened_prompt(
    messages: list[Json], prompt_of: Callable[[list[Json]], Prompt], most_tokens: int
) -> Prompt:
    """Returns the prompt of as many of the latest messages as fit, and at least of the last one.
    The instructions at the start stay, and a result goes only with its call.
    """
    head = list(takewhile(lambda each: each["role"] in ("system", "developer"), messages))
    later = range(len(head) + 1, len(messages))
    starts = [len(head), *(index for index in later if messages[index]["role"] != "tool")]
    fitting: dict[int, Prompt] = {}

    def fits(start: int) -> bool:
        try:
            prompt = prompt_of(head + messages[start:])
        except PromptTooLongError:
            return False
        if len(prompt.tokens) <= most_tokens:
            fitting[start] = prompt
        return start in fitting

    first = 0 if fits(starts[0]) else bisect_left(starts, True, 1, key=fits)
    start = starts[min(first, len(starts) - 1)]
    return fitting.get(start) or prompt_of(head + messages[start:])
