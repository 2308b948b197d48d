"""Writes the prompt that asks a model to fill in the middle of a text, with its own tokens."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from forerun.errors import ParameterError
from forerun.text.escaping import Escaper
from forerun.text.tokenizer import Tokenizer

# Each has the tokens for the prefix, the suffix and the middle. Mistral's suffix comes first.
SPELLINGS = (
    *(
        tuple(form.format(part) for part in ("prefix", "suffix", "middle"))
        for form in ("<|fim_{}|>", "<fim_{}>", "<fim-{}>", "<|code_{}|>")
    ),
    tuple(f"<\uff5cfim\u2581{part}\uff5c>" for part in ("begin", "hole", "end")),
    *(tuple(f"{lead}<{part}>" for part in ("PRE", "SUF", "MID")) for lead in ("\u2581", "")),
    ("[PREFIX]", "[SUFFIX]"),
)
REPOSITORY = ("<|repo_name|>", "<|fim_repo|>", "<repo_name>", "<reponame>")
FILE = ("<|file_sep|>", "<|fim_sep|>", "<file_sep>", "<|file_separator|>")
ENDINGS = ("<|endoftext|>", "<|end_of_text|>", "<EOT>", "\u2581<EOT>", "<|fim_pad|>", "<fim_pad>")
CUTS = 8  # A long prefix is cut at multiples of this share of the room.


class File(NamedTuple):
    name: str
    text: str


class Infill:
    """Makes one model's prompts for filling in. Any thread may call it."""

    def __init__(self, tokenizer: Tokenizer, splits_special_tokens: bool = True) -> None:
        self._tokenizer, self._splits = tokenizer, splits_special_tokens
        whole = (each for each in SPELLINGS if len(self._ids(each)) == len(each))
        self.spelling = next(whole, ())  # It is empty if the model cannot fill in.

    @property
    def endings(self) -> list[int]:
        """Returns the tokens with which a model leaves the gap, beside its EOS."""
        return self._ids([*self.spelling, *REPOSITORY, *FILE, *ENDINGS])

    def tokens(
        self, prefix: str, suffix: str, room: int, begun: str = "", files: Sequence[File] = ()
    ) -> list[int]:
        """Returns the prompt. `begun` is the beginning of the middle, and `files` go first.

        What does not fit `room` is left out, the farthest from the gap first. The cuts stay where
        they are while a person types, so that the prefix cache still has the prompt's beginning.
        """
        if not self.spelling:
            cause = "this model has no tokens for filling in the middle"
            raise ParameterError(f"a suffix is not supported: {cause}", "suffix")
        opening, turn, *closing = ([each] for each in self._ids(self.spelling))
        bos = [t for t in self._tokenizer.encode("")[:1] if t == self._tokenizer.bos_token_id]
        before, after, middle = self._encode(prefix), self._joined(suffix), self._joined(begun)
        step = max(1, room // CUTS)
        room -= len(bos) + len(self.spelling) + len(middle)
        after = after[: max(2 * step, (room - len(before)) // step * step)]
        others = _last(self._others(files), room - len(after) - len(before), step)
        before = _last(before, room - len(after), step)
        if not closing:
            return bos + others + turn + after + opening + before + middle
        return bos + others + opening + before + turn + after + closing[0] + middle

    def _others(self, files: Sequence[File]) -> list[int]:
        """Returns other files as a repository, if the model knows that form."""
        repository, separator = self._ids(REPOSITORY)[:1], self._ids(FILE)[:1]
        if not (files and separator):
            return [token for _, text in files for token in self._encode(f"{text}\n\n")]
        tokens = repository and repository + self._encode("project\n")
        for name, text in (*files, File("file", "")):
            tokens += separator + self._encode(f"{name}\n{text}")
        return tokens

    def _ids(self, texts: Sequence[str]) -> list[int]:
        ids = map(self._tokenizer.backend.token_to_id, texts)
        return [each for each in ids if each is not None]

    def _encode(self, text: str) -> list[int]:
        if not self._splits:
            return self._tokenizer.encode(text, add_special_tokens=False)
        return self._escaper.encode(self._escaper.marked(text))[self._tokenizer.chat_adds_bos :]

    def _joined(self, text: str) -> list[int]:
        """Encodes a text without the space that SentencePiece puts before one."""
        lead = self._encode("\n")
        if len(lead) < 2 or (tokens := self._encode(f"\n{text}"))[: len(lead)] != lead:
            return self._encode(text)
        return tokens[len(lead) :]

    @cached_property
    def _escaper(self) -> Escaper:
        markers = {*self.spelling, *REPOSITORY, *FILE, *ENDINGS}
        added = self._tokenizer.backend.get_added_tokens_decoder().items()
        controls = {t.content: id for id, t in added if t.special or t.content in markers}
        return Escaper(self._tokenizer, controls)


def _last(tokens: list[int], room: int, step: int) -> list[int]:
    """Returns at most `room` of the last tokens, from a multiple of `step` on."""
    excess = max(0, len(tokens) - room)
    return tokens[excess + -excess % step :]
