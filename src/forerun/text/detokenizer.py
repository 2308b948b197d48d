"""Turns tokens into text one at a time."""

from collections.abc import Sequence

from forerun.text.tokenizer import Tokenizer

REPLACEMENT = "\ufffd"  # What the bytes of an unfinished character decode to.
MOST_CONTEXT = 16


class Detokenizer:
    """A token's text depends on its neighbours: a character can span tokens, and SentencePiece
    drops the first token's leading space. So each token is decoded in a window that begins with
    text that is already out, and only what that adds is returned.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special: bool) -> None:
        self._tokenizer, self._skip_special = tokenizer, skip_special
        self._window: list[int] = []
        text = ""
        for size in range(1, min(len(prompt), MOST_CONTEXT) + 1):
            self._window = list(prompt[-size:])
            text = self._decode(self._window)
            if text and not text.startswith(REPLACEMENT):
                break
        self._context = len(self._window)  # tokens whose text was all out when the window began
        self._emitted = len(text)  # characters of the window's text
        self._cut_prompt = text if text.endswith(REPLACEMENT) else ""

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        settled = text.rstrip(REPLACEMENT)
        if self._cut_prompt and len(settled) > len(self._cut_prompt.rstrip(REPLACEMENT)):
            # A character that the prompt began belongs to the output that completes it.
            while not settled.startswith(self._cut_prompt):
                self._cut_prompt = self._cut_prompt[:-1]
            self._emitted, self._cut_prompt = len(self._cut_prompt), ""
        piece = settled[self._emitted :]
        self._emitted += len(piece)
        if piece and len(settled) == len(text):
            shorter = self._decode(self._window[self._context :])
            if not shorter.startswith(REPLACEMENT):  # A window must not begin inside a character.
                del self._window[: self._context]
                self._emitted = len(shorter)
            self._context = len(self._window)
        return piece

    def flush(self) -> str:
        """What is still held back, now that no token will complete it."""
        rest = self._decode(self._window)[self._emitted :]
        self._emitted += len(rest)
        return rest

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, self._skip_special)
