"""Reads a chat's messages from a terminal, with editing and a history that outlives the chat."""

from collections.abc import Callable
from contextlib import suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from forerun.machine import cache_folder

HISTORY_FILE = "chat-history"


def _history(is_saved: bool) -> History:
    path = cache_folder() / HISTORY_FILE
    with suppress(OSError):
        if is_saved:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o600)
            return FileHistory(path)
    return InMemoryHistory()


def message_reader(saves_history: bool) -> Callable[[], str]:
    """Returns a function that reads one message, which pasted lines are too."""
    keys = KeyBindings()

    @keys.add("escape", "enter")
    def _break_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    session = PromptSession[str](
        ">>> ", history=_history(saves_history), key_bindings=keys, prompt_continuation="... "
    )
    return session.prompt
