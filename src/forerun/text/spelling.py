"""Tells what one token adds to a text, for lists of logprobs."""

from functools import cached_property

from forerun.text.detokenizer import BYTE_PIECE, REPLACEMENT
from forerun.text.tokenizer import Tokenizer

# Byte-level BPE writes a visible byte as itself, and the others as characters from 256 on.
_INVISIBLE = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
_TO_LATIN_1 = dict(enumerate(_INVISIBLE, 256))


class Speller:
    """Gives the text or the bytes of a single token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def _lead(self) -> tuple[list[int], int]:
        """Returns tokens to put before the one that is decoded, and the length of their text.
        SentencePiece drops the first token's space.
        """
        tokens = self._tokenizer.encode("a", add_special_tokens=False)
        return tokens, len(self._tokenizer.decode(tokens))

    def text(self, token: int) -> str:
        tokens, length = self._lead
        return self._tokenizer.decode([*tokens, token])[length:]

    def utf8(self, token: int) -> bytes:
        """Returns a token's bytes, which unlike its text are right for part of a character too."""
        if REPLACEMENT not in (text := self.text(token)):
            return text.encode()
        piece: str = self._tokenizer.convert_ids_to_tokens(token)
        if fallback := BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(fallback[1])
        try:
            return piece.translate(_TO_LATIN_1).encode("latin-1")
        except UnicodeEncodeError:  # The token holds the replacement character itself.
            return text.encode()
