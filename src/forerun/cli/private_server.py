"""Runs `forerun serve` in a child process that cannot outlive its parent.

The two talk in lines. The parent sends the command's words, so that no command line shows a key.
The child answers with its address. When the parent sends a file's name, the child moves its log
there from the terminal, and says so. When its input ends, for whatever cause, the child stops.
"""

import json
import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TextIO

from forerun import machine
from forerun.errors import logger

STOP_SECONDS = 30  # The server has this long to write its pending prefixes.
# With -P, no file of the person's project is imported. A load that is stopped leaves the lock of
# its progress bar, which Python removes with a needless warning.
_PYTHON_FLAGS = ("-P", "-Wignore:resource_tracker")
_CHILD = f"""from forerun.cli.main import main
from {__name__} import join_parent
raise SystemExit(main(join_parent()))"""


class PrivateServer:
    """Owns a server's process, from entering until leaving."""

    def __init__(self) -> None:
        # Ctrl-C reaches the terminal's whole group of processes, but is meant for the agent.
        self._process = subprocess.Popen(
            [sys.executable, *_PYTHON_FLAGS, "-c", _CHILD],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._log: Path | None = None

    def __enter__(self) -> Self:
        return self

    def start(self, words: list[str]) -> str:
        """Runs `forerun serve` with these words, and returns its address once it listens."""
        return self._ask(words)

    def leave_terminal(self) -> Path:
        """Sends the rest of the server's log to a file, and returns its path."""
        folder = machine.cache_folder() / "logs"
        folder.mkdir(parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(".log", "server-", folder)
        os.close(descriptor)
        self._log = Path(name)
        self._ask(name)
        return self._log

    def _ask(self, message: Any) -> str:
        assert self._process.stdin
        assert self._process.stdout
        with suppress(OSError):  # The missing answer tells of it.
            self._process.stdin.write(json.dumps(message).encode() + b"\n")
            self._process.stdin.flush()
        if not (answer := self._process.stdout.readline()):
            raise OSError(f"the server did not start (status {self._process.wait()})")
        return answer.decode().strip()

    def __exit__(self, *_: object) -> None:
        early = self._process.poll()
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.communicate(timeout=STOP_SECONDS)  # This ends its input.
        finally:
            self._process.kill()
            self._process.wait()
        if self._log and early is not None:
            logger.warning("the server ended early, with status %d; see %s", early, self._log)
        elif self._log:
            with suppress(OSError):  # Windows keeps a file that someone is reading.
                self._log.unlink()


def join_parent() -> list[str]:
    """Begins the child's side of the talk, and returns the command that it is to run."""
    # Nothing that the server prints or starts may get at the two pipes.
    orders, answers = open(os.dup(0)), open(os.dup(1), "w")  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def tell_address(record: logging.LogRecord) -> bool:
        if found := re.match(r"serving .* at (http://\S+)/v1", record.getMessage()):
            print(found[1], file=answers, flush=True)
        # The page would ask for a key that the person does not have.
        return not (found or record.getMessage().startswith("the chat page"))

    if not (line := orders.readline()):
        sys.exit()
    logger.addFilter(tell_address)
    threading.Thread(target=_obey, args=(orders, answers), daemon=True).start()
    return ["serve", *json.loads(line)]


def _obey(orders: TextIO, answers: TextIO) -> None:
    with suppress(OSError):
        for line in orders:
            with open(json.loads(line), "ab") as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
            print("moved", file=answers, flush=True)
    signal.raise_signal(signal.SIGTERM)
    time.sleep(STOP_SECONDS)
    os._exit(1)
