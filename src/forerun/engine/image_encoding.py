"""Encodes the images of the running sequences between steps, a slice at a time.

A sequence runs up to its first piece that is not yet encoded, and then sits out steps. So no other
request waits for an image, and an abort ends the work within a slice.
"""

import time
from collections.abc import Iterable
from functools import partial

from forerun.background import Background
from forerun.engine.image_cache import ImageCache
from forerun.engine.images import ROW_BYTES, Piece, PieceKey, PlacedPiece
from forerun.engine.sequence import Sequence
from forerun.errors import ParameterError
from forerun.models.vision.parts import Rows
from forerun.runner.vision import Encoding, VisionRunner

MOST_UNDER_WAY = 2  # pieces, each of which has its own scratch memory


class ImageEncoder:
    """Chooses which pieces to encode, and holds their rows until their sequences have run them."""

    def __init__(self, runner: VisionRunner, cache: ImageCache[Rows]) -> None:
        self.vision, self._runner, self._cache = runner.vision, runner, cache
        self.rows: dict[PieceKey, Rows] = {}
        self.is_encoding = False  # The last call of `advance` ran a slice.
        self._under_way: dict[PieceKey, Background[Encoding]] = {}  # in the order of their turns

    def advance(self, running: Iterable[Sequence], seconds: float) -> dict[Sequence, int]:
        """Encodes for about `seconds`, or for one slice if that is longer.

        For each sequence that still lacks a piece, it returns the position where that begins.
        """
        readers = [each for each in running if each.request.prompt.images]
        deadline, self.is_encoding = time.perf_counter() + seconds, False
        missing = self._missing(readers)
        while missing and self._run_a_slice(missing):
            self.is_encoding, missing = True, self._missing(readers)
            if time.perf_counter() >= deadline:
                break
        if not missing:
            self._under_way.clear()
            self._runner.release()
        return {sequence: pieces[0].mark.begin for sequence, pieces in missing.items()}

    def _missing(self, readers: list[Sequence]) -> dict[Sequence, list[PlacedPiece]]:
        """Keeps only the rows that are still to run, and returns the pieces that have none."""
        held, self.rows, missing = self.rows, {}, dict[Sequence, list[PlacedPiece]]()
        for sequence in readers:
            for placed in sequence.request.prompt.images:
                if placed.mark.end <= sequence.memory.num_cached:
                    continue
                key = placed.piece.key
                if (rows := held[key] if key in held else self._cache.get(key)) is None:
                    missing.setdefault(sequence, []).append(placed)
                else:
                    self.rows[key] = rows
        return missing

    def _run_a_slice(self, missing: dict[Sequence, list[PlacedPiece]]) -> bool:
        """Encodes one slice, and says whether any piece was decoded and ready for that."""
        self._choose(missing)
        key = next((key for key, job in self._under_way.items() if job.is_done), None)
        if key is None:
            return False
        job = self._under_way.pop(key)
        try:
            next(job.result())
            self._under_way[key] = job
        except StopIteration as end:
            self.rows[key] = end.value
            self._cache.put(key, end.value, end.value.nbytes)
        except (MemoryError, RuntimeError, ValueError) as error:
            for sequence, pieces in missing.items():
                if any(piece.key == key for _, piece in pieces):
                    sequence.completion.fail(ParameterError(f"an image cannot be encoded: {error}"))
            return False
        return True

    def _choose(self, missing: dict[Sequence, list[PlacedPiece]]) -> None:
        """Begins the oldest sequence's next piece, and that of any with much less left to do."""
        wanted = {piece.key for pieces in missing.values() for _, piece in pieces}
        self._under_way = {key: job for key, job in self._under_way.items() if key in wanted}
        if not (due := self._due(missing)):
            return
        oldest, shortest = due[0], min(due, key=_num_tokens)
        may_pass = 2 * _num_tokens(shortest) <= _num_tokens(oldest)
        for pieces in [oldest, shortest] if may_pass else [oldest]:
            piece = pieces[0].piece
            if piece.key not in self._under_way and len(self._under_way) < MOST_UNDER_WAY:
                self._under_way[piece.key] = Background(partial(self._begin, piece))

    def _due(self, missing: dict[Sequence, list[PlacedPiece]]) -> list[list[PlacedPiece]]:
        """Once many rows wait to be run, a sequence must run its own before it gets any more."""
        has_room = sum(rows.nbytes for rows in self.rows.values()) < ROW_BYTES
        return [
            pieces
            for sequence, pieces in missing.items()
            if has_room or not _has_rows_before(sequence, pieces[0])
        ]

    def _begin(self, piece: Piece) -> Encoding:
        return self._runner.begin(piece.pixels())


def _has_rows_before(sequence: Sequence, placed: PlacedPiece) -> bool:
    ends = (mark.end for mark, _ in sequence.request.prompt.images)
    return any(sequence.memory.num_cached < end <= placed.mark.begin for end in ends)


def _num_tokens(pieces: list[PlacedPiece]) -> int:
    return sum(mark.end - mark.begin for mark, _ in pieces)
