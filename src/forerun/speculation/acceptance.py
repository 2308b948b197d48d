"""Estimates how often one proposer's tokens come true."""

from collections.abc import Sequence

from forerun.speculation.protocol import Context, Draft

LEVELS = 10  # of confidence
DEPTHS = 4  # told apart where a proposer gives no confidences
# The counts decay by these factors with each new token: over all sequences, and for one.
LONG_MEMORY, SHORT_MEMORY = 0.98, 0.8
PRIOR_WEIGHT, RECENT_PRIOR_WEIGHT = 3.0, 0.6
SUREST = 0.98


class AcceptanceEstimator:
    """Counts hits by kind of token, and scales their rates by how a sequence has fared of late."""

    def __init__(self) -> None:
        # By kind: each level of confidence for a draft's first token, for later ones, then depths.
        priors = [(level + 0.5) / LEVELS for level in range(LEVELS)] * 2 + [0.5] * DEPTHS
        self._rates, self._counts = priors, [PRIOR_WEIGHT] * len(priors)
        self._recent: dict[Context, tuple[float, float]] = {}  # hits, and those expected
        # These regress prediction errors on recent form, so that mere lucky streaks get no weight.
        self._form_covariance = self._form_variance = 0.0

    def chances(self, context: Context, draft: Draft) -> list[float]:
        """Returns, for each token, the chance that the draft is right up to and including it."""
        trust = (self._form_covariance + 0.1) / (self._form_variance + 0.1)
        scale = 1 + min(max(trust, 0), 1) * _form(*self._recent.get(context, (0, 0)))
        chances, chance = [], 1.0
        for kind in _kinds(draft):
            rate = self._rates[kind] * scale
            chance *= rate if rate < SUREST else SUREST
            chances.append(chance)
        return chances

    def judge(self, context: Context, draft: Draft, committed: Sequence[int]) -> None:
        """Updates the rates by a draft, whether it ran or not, so they stay current at no cost."""
        hits, expected = self._recent.get(context, (0, 0))
        for kind, guess, token in zip(_kinds(draft), draft.tokens, committed, strict=False):
            rate, is_hit = self._rates[kind], guess == token
            foretold = min(rate * _form(hits, expected), 1 - rate)
            self._form_covariance = LONG_MEMORY * self._form_covariance + foretold * (is_hit - rate)
            self._form_variance = LONG_MEMORY * self._form_variance + foretold * foretold
            hits, expected = SHORT_MEMORY * hits + is_hit, SHORT_MEMORY * expected + rate
            self._counts[kind] = LONG_MEMORY * self._counts[kind] + 1
            self._rates[kind] += (is_hit - rate) / self._counts[kind]
            if not is_hit:
                break
        self._recent[context] = hits, expected

    def release(self, context: Context) -> None:
        self._recent.pop(context, None)


def _form(hits: float, expected: float) -> float:
    """Returns the share by which a sequence has lately beaten the rates."""
    return (hits - expected) / (expected + RECENT_PRIOR_WEIGHT)


def _kinds(draft: Draft) -> list[int]:
    if draft.confidences is None:
        return [2 * LEVELS + min(depth, DEPTHS - 1) for depth in range(len(draft.tokens))]
    return [
        int(confidence * (LEVELS - 1e-9)) + (LEVELS if depth else 0)
        for depth, confidence in enumerate(draft.confidences)
    ]
