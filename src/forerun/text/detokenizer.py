"""Turns tokens into text one at a time."""

import codecs
import re
from collections.abc import Sequence

from forerun.text.tokenizer import Tokenizer

REPLACEMENT = "\ufffd"  # The bytes of an unfinished character decode to this.
BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # SentencePiece spells a lone byte so.
MOST_CONTEXT = 16
LONGEST_WINDOW = 32
LONGEST_CHARACTER = 4  # in bytes, and so in tokens


class Detokenizer:
    """Turns one sample's tokens into text as they come.

    A token's text depends on its neighbours: a character can span tokens, and SentencePiece drops
    the first token's leading space. So each token is decoded in a window that begins with text that
    is already out, and only what that adds is returned.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        skip_special: bool,
        shown: frozenset[int] = frozenset(),
    ) -> None:
        """Begins after a prompt. The special tokens in `shown` are never skipped."""
        self._tokenizer, self._shown = tokenizer, shown
        self._special = tokenizer.special_token_ids if skip_special else frozenset()
        self._window: list[int] = []
        text = ""
        for size in range(1, min(len(prompt), MOST_CONTEXT) + 1):
            self._window = [token for token in prompt[-size:] if self._is_shown(token)]
            text = self._decode(self._window)
            if text and not text.startswith(REPLACEMENT):
                break
        self._context = len(self._window)  # tokens whose text was all out when the window began
        self._emitted = len(text)  # characters of the window's text
        self._cut_prompt = text if text.endswith(REPLACEMENT) else ""

    def push(self, token: int) -> str:
        """Takes the next token, and returns the text that no later token can change."""
        if not self._is_shown(token):
            return ""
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
        if len(self._window) > LONGEST_WINDOW:
            return piece + self._shorten(text)
        if piece and len(settled) == len(text):
            shorter = self._decode(self._window[self._context :])
            if not shorter.startswith(REPLACEMENT):  # A window must not begin inside a character.
                del self._window[: self._context]
                self._emitted = len(shorter)
            self._context = len(self._window)
        return piece

    def skipped_name(self, token: int) -> str | None:
        """Returns the name of a special token that `push` leaves out, and None for any other."""
        return self._tokenizer.convert_ids_to_tokens(token) if self._is_skipped(token) else None

    def marker_name(self, token: int) -> str | None:
        """Returns the name of a special token that `push` keeps only because it is `shown`."""
        is_marker = token in self._shown and token in self._special
        return self._tokenizer.convert_ids_to_tokens(token) if is_marker else None

    def flush(self) -> str:
        """Returns what is still held back, now that no token will complete it."""
        rest = self._decode(self._window)[self._emitted :]
        self._emitted += len(rest)
        return rest

    def _shorten(self, text: str) -> str:
        """Cuts a window that stray bytes have kept growing to the few tokens that can still affect
        later text, and returns the replacement characters that were held back for the others.
        """
        held = 0
        if run := self._final_bytes():
            # SentencePiece decodes a run of bytes as a whole: one fault in it spoils every byte.
            try:
                characters, size = codecs.utf_8_decode(run, "strict", False)
            except UnicodeDecodeError as fault:
                kept = self._window[-len(run) :][fault.start : fault.start + LONGEST_CHARACTER]
            else:
                if size < len(run):  # The next few tokens will finish the character, or spoil it.
                    return ""
                kept = self._window[-len(characters[-1].encode()) :]
        else:
            kept = self._window[-LONGEST_CHARACTER:]
            held = int(text[self._emitted :].endswith(REPLACEMENT))
        released = text[self._emitted : len(text) - held]
        self._window, self._context, self._cut_prompt = kept, len(kept), ""
        self._emitted = len(self._decode(kept)) - held
        return released

    def _final_bytes(self) -> bytes:
        """Returns the bytes of the run of SentencePiece's byte tokens that ends the window."""
        run = bytearray()
        for piece in self._tokenizer.convert_ids_to_tokens(reversed(self._window)):
            if not (match := BYTE_PIECE.fullmatch(piece)):
                break
            run.insert(0, int(match[1], 16))
        return bytes(run)

    def _is_skipped(self, token: int) -> bool:
        return token in self._special and token not in self._shown

    def _is_shown(self, token: int) -> bool:
        """Tells whether decoding sees a token. It drops unknown ids, and special ones if asked."""
        is_known = self._tokenizer.backend.id_to_token(token) is not None
        return is_known and not self._is_skipped(token)

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, False)
