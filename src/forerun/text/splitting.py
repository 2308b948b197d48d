"""How byte-level tokenizers cut text into words, by the names that GGUF files give them."""

from typing import NamedTuple

from tokenizers import Regex, pre_tokenizers


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    prefers_whole_words: bool = False  # A word that is a token is not built from merges.
    adds_bos: bool = False  # unless the file says

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*cuts, to_bytes])


_CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s+(?!\S)|\s+"
_GPT2 = rf"{_CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|{_SPACES}"


def _gpt4(digits: int) -> str:
    words = rf"(?i:{_CONTRACTION})|{_LEAD}\p{{L}}+"
    return rf"{words}|\p{{N}}{{1,{digits}}}|{_SIGNS}[\r\n]*|\s*[\r\n]+|{_SPACES}"


def _cased(digits: int, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{{1,{digits}}}|{_SIGNS}[\r\n/]*|\s*[\r\n]+|{_SPACES}"


# The first name of each is the one that is written.
SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2 phi-2": Splitting((_GPT2,)),
        "smollm starcoder refact command-r": Splitting((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 falcon3": Splitting((_gpt4(3),), True, True),
        "dbrx smaug-bpe": Splitting((_gpt4(3),)),
        "qwen2 deepseek-r1-qwen": Splitting((_gpt4(1),)),
        "tekken pixtral": Splitting((_cased(1),), True, True),
        "gpt-4o": Splitting((_cased(3, f"(?i:{_CONTRACTION})?"),)),
    }.items()
    for name in names.split()
}
