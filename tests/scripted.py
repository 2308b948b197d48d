"""Proposers that follow a script, for tests of verification and of the controller."""

import random

import numpy as np

from forerun.speculation import Draft, Proposer


class Oracle(Proposer):
    """Knows the answers. `is_right(position in the output)` says which of them it gives away."""

    def __init__(self, results, is_right=lambda position: True):
        self._is_right = is_right
        self._answers = [
            result.prompt_token_ids + output.token_ids
            for result in results
            for output in result.outputs
        ]

    def propose(self, contexts, limits):
        return list(map(self.draft, contexts, limits))

    def draft(self, context, limit):
        known, tokens = len(context.tokens), context.tokens
        answer = next((each for each in self._answers if each[:known] == tokens), [])
        # It goes on past the answer's end, so that a stop falls inside the draft.
        rest = (answer[known:] + [5] * limit)[:limit]
        position = known - context.num_prompt_tokens
        return [
            token if self._is_right(position + i) else self._wrong(known + i)
            for i, token in enumerate(rest)
        ]

    def _wrong(self, index):
        """For every answer, since samples of one prompt can begin alike."""
        return min(set(range(6, 333)) - {each[index] for each in self._answers if each[index:]})


class Nonsense:
    """Keeps to no part of the protocol but the number of drafts."""

    def __init__(self):
        self._rng = random.Random(0)

    def propose(self, contexts, limits):
        for context in contexts:
            context.tokens[-1] = 7
        return [self._draft() for _ in contexts]

    def _draft(self):
        values = [3, 4, 5, 6, np.int64(7), -1, 333, 1 << 70, 2.5, None, "8", True]
        tokens = self._rng.choices(values, k=self._rng.choice([0, 2, 500]))
        confidences = self._rng.choices([0.5, -3, 9, float("nan")], k=self._rng.choice([1, 500]))
        return self._rng.choice([tokens, iter(tokens), Draft(tokens, confidences)])
