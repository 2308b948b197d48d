"""Runs one client's slow work on a thread of its own, so that no step waits for it."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

Result = TypeVar("Result")


class Background(Generic[Result]):
    """A Background calls a function on a new thread, which does not delay the program's exit.

    An executor would do so, and it refuses work once the main thread has ended.
    """

    def __init__(self, work: Callable[[], Result]) -> None:
        self._result: Result
        self._error: Exception | None = RuntimeError("its thread did not survive a fork")
        self._thread = threading.Thread(target=self._run, args=(work,), daemon=True)
        self._thread.start()

    @property
    def is_done(self) -> bool:
        return not self._thread.is_alive()

    def result(self) -> Result:
        """Waits for the function, and returns what it returned or raises what it raised."""
        self._thread.join()
        if self._error:
            raise self._error
        return self._result

    def _run(self, work: Callable[[], Result]) -> None:
        try:
            self._result, self._error = work(), None
        except Exception as error:
            self._error = error
