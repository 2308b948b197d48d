"""Keeps other threads, and Ctrl-C, out of the engine's bookkeeping."""

# The `signal` module wraps these calls in enum conversions that take longer than the calls do.
import _signal  # type: ignore[import-not-found]
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

from forerun.system import system

Result = TypeVar("Result")


class EngineLock:
    """Locks the engine. While the main thread holds it, Ctrl-C is put off until the release."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._holder: int | None = None
        self._pending: tuple[Any, ...] = ()
        _locks.add(self)

    @property
    def held_here(self) -> bool:
        return self._holder == threading.get_ident()

    def run(self, action: Callable[[], Result]) -> Result:
        """Calls `action` under the lock. With `with`, Ctrl-C could land before the block."""
        with self._lock:
            handler = _signal.getsignal(_signal.SIGINT)
            if threading.current_thread() is not threading.main_thread() or not callable(handler):
                return self._hold(action)
            _signal.signal(_signal.SIGINT, self._postpone)
            try:
                return self._hold(action)
            finally:
                _signal.signal(_signal.SIGINT, handler)
                pending, self._pending = self._pending, ()
                if pending:
                    handler(*pending)

    def _hold(self, action: Callable[[], Result]) -> Result:
        if self.held_here:
            raise RuntimeError("the engine cannot be called from inside one of its own steps")
        self._holder = threading.get_ident()
        try:
            return action()
        finally:
            self._holder = None

    def _postpone(self, *signal_and_frame: Any) -> None:
        self._pending = signal_and_frame


# A fork waits for steps that are under way, since their threads would not exist in the child.
_locks: weakref.WeakSet[EngineLock] = weakref.WeakSet()
_held_for_fork = threading.local()


def _before_fork() -> None:
    _held_for_fork.stack = ExitStack()
    for lock in sorted(_locks, key=id):
        _held_for_fork.stack.enter_context(lock._lock)


def _after_fork() -> None:
    _held_for_fork.stack.close()


system.around_fork(_before_fork, _after_fork)
