"""Keeps the rows of a head that a drafter runs, since the whole head would be most of its cost."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.layout import PANEL_CHANNELS
from forerun.machine import reserve_memory
from forerun.quantization.formats import Format, channel_offsets, panel_bytes

ROWS_AT_ONCE = 256  # This bounds the indices of a copy.
Refresh = Callable[[NDArray[Any], int, int], None]


class _Copy(NamedTuple):
    """Holds a packed matrix and its shortened copy, both as [panel, byte]."""

    whole: NDArray[np.uint8]
    short: NDArray[np.uint8]
    offsets: NDArray[np.intp]


class Shortlist:
    """A Shortlist has the most recently seen tokens, filled up with the most frequent ones.

    So it follows the language and the subject of the text.
    """

    def __init__(
        self, size: int, common: Sequence[int] = (), refresh: Refresh = lambda *_: None
    ) -> None:
        """Takes the `common` tokens, the commonest first. After those come the lowest ids, which a
        tokenizer learns first. `refresh` hears which bytes of an array have changed.
        """
        self.ids = np.arange(size, dtype=np.int32)  # the token in each place
        self._refresh = refresh
        self._common, self._copies = list(common[:size])[::-1], list[_Copy]()
        self._places: OrderedDict[int, int] = OrderedDict()  # by token, the next to go first

    def shortened(
        self, whole: NDArray[np.uint8], format: Format, columns: int
    ) -> NDArray[np.uint8]:
        """Returns the packed matrix that has a row for each place, once `reset` has filled it."""
        size = panel_bytes(format, columns)
        short = reserve_memory(len(self.ids) // PANEL_CHANNELS * size, huge_pages=True)
        offsets = channel_offsets(format, columns)
        self._copies.append(_Copy(whole.reshape(-1, size), short.reshape(-1, size), offsets))
        return short

    def reset(self) -> None:
        self.ids[:] = np.arange(len(self.ids))
        self._places = OrderedDict((token, token) for token in reversed(range(len(self.ids))))
        for whole, short, _ in self._copies:
            short[:] = whole[: len(short)]
        self._changed(0, len(self.ids) // PANEL_CHANNELS)
        self.add(self._common)

    def add(self, tokens: Sequence[int]) -> None:
        places, new = self._places, {}
        for token in tokens:
            if token in places:
                places.move_to_end(token)
            else:
                places[token] = place = places.popitem(last=False)[1]
                new[place] = token
        pairs = list(new.items())
        for first in range(0, len(pairs), ROWS_AT_ONCE):
            self._copy(*np.array(pairs[first : first + ROWS_AT_ONCE]).T)
        for first, end in _runs(place // PANEL_CHANNELS for place in new):
            self._changed(first, end)

    def _changed(self, first: int, end: int) -> None:
        """Reports some panels."""
        arrays: list[NDArray[Any]] = [self.ids, *(copy.short.ravel() for copy in self._copies)]
        for array in arrays:
            size = array.nbytes * PANEL_CHANNELS // len(self.ids)
            self._refresh(array, first * size, end * size)

    def _copy(self, places: NDArray[np.intp], tokens: NDArray[np.intp]) -> None:
        self.ids[places] = tokens
        for whole, short, offsets in self._copies:
            rows = whole[tokens[:, None] // PANEL_CHANNELS, offsets[tokens % PANEL_CHANNELS]]
            short[places[:, None] // PANEL_CHANNELS, offsets[places % PANEL_CHANNELS]] = rows


def _runs(numbers: Iterable[int]) -> list[tuple[int, int]]:
    """Returns the ranges of consecutive numbers."""
    given = set(numbers)
    firsts = sorted(each for each in given if each - 1 not in given)
    ends = sorted(each + 1 for each in given if each + 1 not in given)
    return list(zip(firsts, ends, strict=True))
