"""Decides how far to draft, and how much of each draft to run, for the most tokens a second.

All is priced in tokens: a second is worth what the engine has lately made in one. A row, or a
proposer's work, is bought if the tokens expected of it exceed its price.
"""

import statistics
from collections import deque
from collections.abc import Sequence

from forerun.speculation.costs import StepCosts

# What a proposer may spend on drafts that are not expected to pay, to find out whether they would.
PROBE_SHARE_OF_TIME, PROBE_SHARE_OF_GAIN = 0.01, 0.15
FIRST_LIMIT = 3
# Time is overpriced by this factor, since a draft that only just pays is usually overrated.
CAUTION = 1.08
# While the gain is below this, a plain step follows each run of drafts. Only that shows what the
# drafts' rows really add, once the machine's speed has changed.
DOUBTFUL_GAIN, MOST_DRAFTED_STEPS = 1.3, 10
MEMORY = 0.9  # the decay of the running averages, for each step


class DraftBudget:
    """Decides how deep one proposer drafts. One that takes next to no time has no bound."""

    def __init__(self, longest: int, seconds_per_token: float) -> None:
        # By depth, a sequence and step: the tokens gained less their rows' price, and how often
        # the proposer goes that far.
        self._worth = [0.3 if depth < FIRST_LIMIT else 0.0 for depth in range(longest)]
        self._reach = [1.0] * longest
        # A median, since a call may include work that is done once, such as reading a prompt.
        self._timings = deque([seconds_per_token], maxlen=5)
        self._seconds_per_token = seconds_per_token
        self._credit = 0.0  # seconds
        self._paying_depth = 0

    def limit(self, sequences: int, tokens_per_second: float) -> int:
        """Returns the depth that pays best, plus as much probing as the credit covers."""
        price = self.token_price(tokens_per_second)
        depth, best, profit = 0, 0.0, 0.0
        for index, worth in enumerate(self._worth):
            profit += worth - price * self._reach[index]
            if profit > best:
                depth, best = index + 1, profit
        self._paying_depth = depth
        self._credit += PROBE_SHARE_OF_GAIN * best * sequences / tokens_per_second
        credit = self._credit
        while depth < len(self._worth):
            credit -= self._seconds_per_token * sequences * self._reach[depth]
            if credit < 0:
                break
            depth += 1
        return depth

    def token_price(self, tokens_per_second: float) -> float:
        return self._seconds_per_token * tokens_per_second

    def earn(self, step_seconds: float) -> None:
        self._credit = min(self._credit + PROBE_SHARE_OF_TIME * step_seconds, step_seconds)

    def account(
        self, limit: int, seconds: float, chances: Sequence[Sequence[float]], row_price: float
    ) -> None:
        """Records a proposer's time and expected gain. `chances` has a list for each draft."""
        lengths = [len(each) or 1 for each in chances]  # An empty draft took a look too.
        self._timings.append(seconds / sum(lengths))
        self._seconds_per_token = statistics.median_low(self._timings)
        probed = sum([max(0, length - self._paying_depth) for length in lengths])
        self._credit -= seconds * probed / sum(lengths)

        worth, reach = self._worth, self._reach
        for depth in range(limit):
            worth[depth] *= MEMORY
            reach[depth] *= MEMORY
        weight = (1 - MEMORY) / len(chances)
        for each in chances:
            for depth, chance in enumerate(each or [0.0]):
                reach[depth] += weight
                if chance > row_price:
                    worth[depth] += weight * (chance - row_price)


class Controller:
    """Decides how many tokens of each draft are worth running, from the measured step costs."""

    def __init__(self, costs: StepCosts) -> None:
        self.costs = costs
        # Averages of the tokens made a sequence, and of the time taken in plain steps.
        self._tokens = self._time = 1.0
        self._seconds: list[float] = []
        self._drafted_steps = 0  # since the last plain one
        self.tokens_per_second = self.row_price = 0.0

    @property
    def wants_plain_step(self) -> bool:
        is_due = self._drafted_steps >= MOST_DRAFTED_STEPS
        return is_due and self._tokens < DOUBTFUL_GAIN * self._time

    @property
    def step_seconds(self) -> float:
        return self._seconds[0]

    def begin(self, rows: int, sequences: int) -> None:
        """Sets the prices for a step of `rows` rows before drafts, of which `sequences` decode."""
        seconds = self._seconds = self.costs.starting_at(rows)
        speed_up = max(1, self._tokens / self._time)
        self.tokens_per_second = CAUTION * speed_up * sequences / seconds[0]
        more = min(2 * sequences, len(seconds) - 1)
        self.row_price = self.tokens_per_second * (seconds[more] - seconds[0]) / more

    def price_at(self, draft_rows: int) -> float:
        """Returns the price of one more row, in a step that has `draft_rows` rows of drafts."""
        seconds = self._seconds[draft_rows : draft_rows + 2]
        return self.tokens_per_second * (seconds[-1] - seconds[0]) if seconds else 1

    def lengths(self, chances: Sequence[Sequence[float]], buys_all: bool) -> list[int]:
        """Returns how many tokens of each draft to run: the batch's likeliest, while they pay."""
        rows = sorted([(-chance, index) for index, each in enumerate(chances) for chance in each])
        seconds, price = self._seconds, 0 if buys_all else self.tokens_per_second
        del rows[len(seconds) - 1 :]
        bought, best, gain = 0, 0.0, 0.0
        for count, (negated_chance, _) in enumerate(rows, 1):
            gain -= negated_chance
            profit = gain - price * (seconds[count] - seconds[0])
            if profit >= best:
                bought, best = count, profit
        lengths = [0] * len(chances)
        for _, index in rows[:bought]:
            lengths[index] += 1
        return lengths

    def end(self, draft_rows: int, drafting_seconds: float, tokens_per_sequence: float) -> float:
        """Records a step's outcome, and returns how many plain steps it has taken the time of."""
        self._drafted_steps = self._drafted_steps + 1 if draft_rows else 0
        time = (self._seconds[draft_rows] + drafting_seconds) / self._seconds[0]
        self._tokens = MEMORY * self._tokens + (1 - MEMORY) * tokens_per_sequence
        self._time = MEMORY * self._time + (1 - MEMORY) * min(time, 4)
        return time
