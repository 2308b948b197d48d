"""Learns what a step costs by its rows, from the steps that run anyway."""

import math
from collections.abc import Callable

import numpy as np

KNOTS_PER_DOUBLING = 2
# These are standard deviations, all of the logarithm of a time.
NOISE = 0.06  # of one step
LEVEL_DRIFT = 0.015  # from step to step, for all row counts alike: load, and growing contexts
SHAPE_DOUBT = 0.2  # of the first guess at what doubling the rows costs
SHAPE_DRIFT = 0.003  # of that, from step to step
GUESSED_ROW_COST = 0.06  # as a share of a step of one row
LEAST_ROW_COST = 0.004  # Noise must never make a row look free.
MOST_POOLED = 8
SETTLED_UPDATES, UPDATES_PER_TABLE = 64, 4  # Making the table takes as long as an update.


class StepCosts:
    """Estimates the curve of log time against log rows with a Kalman filter.

    The machine's speed drifts far more than the curve's shape does, and the filter tells the two
    apart. Where it is in doubt it errs on the cheap side, so that such row counts get tried.
    """

    def __init__(self, max_rows: int, bytes_read: Callable[[float], float]) -> None:
        """Starts from a guess, which allows for the more experts that a larger step reads."""
        knots = int(math.log2(max_rows) * KNOTS_PER_DOUBLING) + 2
        doublings = np.arange(knots) / KNOTS_PER_DOUBLING
        self._knots = np.arange(len(doublings))
        self._places = np.log2(np.arange(1, max_rows + 1)) * KNOTS_PER_DOUBLING
        reads = np.array([bytes_read(rows) for rows in 2**doublings])
        self._mean = np.log(np.maximum(1 + GUESSED_ROW_COST * (2**doublings - 1), reads / reads[0]))
        walk = np.minimum.outer(doublings, doublings)
        self._covariance = 100 + SHAPE_DOUBT**2 * walk
        self._drift = LEVEL_DRIFT**2 + SHAPE_DRIFT**2 * walk
        self._pooled: list[float] = []  # Like steps make one update, which keeps this cheap.
        self._pooled_rows = self._num_updates = 0
        self._table: tuple[int, list[float]] = 0, []

    @property
    def is_known(self) -> bool:
        return self._num_updates > 0

    def observe(self, rows: int, seconds: float) -> None:
        is_new = rows != self._pooled_rows
        if is_new:
            self._update()
        self._pooled_rows = rows
        self._pooled.append(math.log(max(seconds, 1e-9)))
        if is_new or len(self._pooled) >= min(MOST_POOLED, self._num_updates):
            self._update()

    def starting_at(self, rows: int) -> list[float]:
        """Returns the seconds for `rows` rows, for one more, and so on up to the most."""
        if self._table[0] != rows:
            covariance, base = self._covariance, round(self._places[rows - 1])
            doubt = covariance.diagonal() + covariance[base, base] - 2 * covariance[base]
            hopeful = self._mean - 0.5 * np.sqrt(np.abs(doubt)) * (self._knots > base)
            seconds = np.exp(np.interp(self._places[rows - 1 :], self._knots, hopeful))
            floor = np.arange(len(seconds)) * (LEAST_ROW_COST * seconds[0])
            self._table = rows, (np.maximum.accumulate(seconds - floor) + floor).tolist()
        return self._table[1]

    def _update(self) -> None:
        if not (count := len(self._pooled)):
            return
        measured = sorted(self._pooled)[(count - 1) // 2]
        self._pooled.clear()
        self._covariance += count * self._drift
        weights = np.maximum(0, 1 - np.abs(self._knots - self._places[self._pooled_rows - 1]))
        reach = self._covariance @ weights
        variance = float(weights @ reach) + NOISE**2 / count
        surprise = measured - float(weights @ self._mean)
        # A step that another process held up says little, so a large surprise is trusted less.
        variance *= max(1, surprise / (2 * math.sqrt(variance)))
        self._mean += reach * (surprise / variance)
        self._covariance -= np.outer(reach, reach / variance)
        self._num_updates += 1
        if self._num_updates < SETTLED_UPDATES or not self._num_updates % UPDATES_PER_TABLE:
            self._table = 0, []
