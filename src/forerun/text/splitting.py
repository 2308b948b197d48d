"""Lists how byte-level tokenizers cut text into words, by the names that GGUF files use."""

from typing import NamedTuple

from tokenizers import Regex, pre_tokenizers


class Splitting(NamedTuple):
    """Describes one of GGUF's pre-tokenizers."""

    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    prefers_whole_words: bool = False  # A word that is a token is not built from merges.
    adds_bos: bool = False  # unless the file says
    composes: bool = False  # Its tokenizers apply NFC, which older files do not say.

    def pre_tokenizer(self, adds_space: bool = False) -> pre_tokenizers.PreTokenizer:
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=adds_space, use_regex=False)
        return pre_tokenizers.Sequence([*cuts, to_bytes])


_CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s+(?!\S)|\s+"
_GPT2 = rf"{_CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|{_SPACES}"


def _gpt4(digits: int, letters: str = r"\p{L}") -> str:
    words = rf"(?i:{_CONTRACTION})|{_LEAD}[{letters}]+"
    signs = rf" ?[^\s{letters}\p{{N}}]+"
    return rf"{words}|\p{{N}}{{1,{digits}}}|{signs}[\r\n]*|\s*[\r\n]+|{_SPACES}"


def _cased(digits: int, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{{1,{digits}}}|{_SIGNS}[\r\n/]*|\s*[\r\n]+|{_SPACES}"


_DIGITS_FIRST = Splitting((r"\p{N}", _GPT2))
_CLAUSES = r" ?[^(\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_ASIAN = r"[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
# DeepSeek's first tokenizers list the letters that have a case, and leave these out.
_UNLISTED = (
    r"\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2d\ua790-\ua7ff\uab30-\uab68"
    r"\x{10570}-\x{105bf}\x{10d40}-\x{10d8f}\x{16e40}-\x{1dfff}"
)
_CASED_WORDS = rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_UNLISTED}]]+"
_WIDE_SIGNS = r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_CHINESE_AND_KANA = r"[\u4e00-\u9fa5\u3040-\u30ff]+"
_SIGNED_WORDS = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|\s*[\r\n]+|{_SPACES}"
)

# The first name of each is the one that is written.
SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "gpt-2 phi-2 mellum gigachat trillion granite-docling": Splitting((_GPT2,)),
        "mpt olmo modern-bert": Splitting((_GPT2,), composes=True),
        "a.x-4.0 exaone4": Splitting((_GPT2,)),
        "smollm starcoder refact command-r codeshell exaone minerva-7b": _DIGITS_FIRST,
        "llama-bpe llama3 llama-v3 falcon3 midm-2.0 lfm2": Splitting((_gpt4(3),), True, True),
        "dbrx smaug-bpe": Splitting((_gpt4(3),)),
        "qwen2 deepseek-r1-qwen": Splitting((_gpt4(1),), composes=True),
        "stablelm2 megrez kormo": Splitting((_gpt4(1),)),
        "qwen35": Splitting((_gpt4(1, r"\p{L}\p{M}"),), composes=True),
        "tekken pixtral": Splitting((_cased(1),), True, True),
        "gpt-4o llama4 kanana2": Splitting((_cased(3, f"(?i:{_CONTRACTION})?"),)),
        "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, r"\p{N}")),
        "deepseek-llm": Splitting(
            (r"[\r\n]", _CASED_WORDS, _WIDE_SIGNS, r"\s+$", _ASIAN, r"\p{N}+")
        ),
        "deepseek-v3": Splitting((r"\p{N}{1,3}", _CHINESE_AND_KANA, _SIGNED_WORDS)),
        "glm4": Splitting((_gpt4(3),), True),
        "poro-chat": Splitting((_CLAUSES,)),
        "viking": Splitting((_CLAUSES, r"\p{N}")),
    }.items()
    for name in names.split()
}
