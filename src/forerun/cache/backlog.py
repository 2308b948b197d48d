"""Runs work that may be left undone, on a thread that no step waits for."""

import os
import threading
from collections import deque
from collections.abc import Callable


class Backlog:
    """Runs tasks in order, and says when the bytes that they hold have reached a limit.

    Its thread lives only while there are tasks. So they are finished before the process exits, and
    more can be added after the main thread has returned, which an executor refuses.
    """

    def __init__(self, name: str, most_bytes: int) -> None:
        self._name, self._most_bytes = name, most_bytes
        self.process = os.getpid()  # A thread does not survive a fork.
        self._tasks: deque[tuple[Callable[[], None], str, int]] = deque()
        self._keys: set[str] = set()
        self._bytes = 0
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def __contains__(self, key: str) -> bool:
        """Says whether a task with this key is waiting or running."""
        return key in self._keys

    @property
    def is_full(self) -> bool:
        return self._bytes >= self._most_bytes

    def add(self, task: Callable[[], None], key: str, size: int) -> None:
        with self._lock:
            self._tasks.append((task, key, size))
            self._keys.add(key)
            self._bytes += size
            if self._thread is None:
                thread = threading.Thread(target=self._work, name=self._name, daemon=False)
                try:
                    thread.start()
                except RuntimeError:  # The system has no thread to spare. The next task asks again.
                    return
                self._thread = thread

    def wait(self) -> None:
        """Returns once all tasks are done."""
        if thread := self._thread:
            thread.join()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._tasks:
                    self._thread = None
                    return
                task, key, size = self._tasks.popleft()
            task()
            with self._lock:
                self._keys.discard(key)
                self._bytes -= size
