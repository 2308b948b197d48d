"""Builds a tokenizer from a list of tokens, as GGUF files and SentencePiece models hold one."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from forerun.text.splitting import SPLITTINGS

SPACE = "\u2581"  # SentencePiece's mark for one


class Kind(IntEnum):
    """Lists the types of token, which GGUF and SentencePiece number alike."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


ADDED_KINDS = frozenset({Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED})  # found before any cutting


class Normalization(NamedTuple):
    """Says what is done to a text before it is cut. The fields are named as GGUF's keys are."""

    nfc: bool = False
    strip_accents: bool = False
    lowercase: bool = False

    def apply_to(self, backend: tokenizers.Tokenizer) -> None:
        """Has `backend` take these steps before any normalizer of its own."""
        steps: list[normalizers.Normalizer] = []
        if self.strip_accents:
            steps += [normalizers.NFD(), normalizers.StripAccents()]
        if self.nfc:
            steps.append(normalizers.NFC())
        if self.lowercase:
            steps.append(normalizers.Lowercase())
        if steps:
            own = [] if backend.normalizer is None else [backend.normalizer]
            backend.normalizer = normalizers.Sequence([*steps, *own])


def framing(prefix: Mapping[str, int], suffix: Mapping[str, int]) -> processors.PostProcessor:
    """Returns the step that puts tokens, given by text and id, before and after each text."""
    return processors.TemplateProcessing(
        single=[*(["first"] if prefix else []), "$A", *(["last"] if suffix else [])],
        special_tokens=[
            {"id": name, "ids": list(added.values()), "tokens": list(added)}
            for name, added in {"first": prefix, "last": suffix}.items()
        ],
    )


def sentencepiece_decoder(adds_space: bool) -> decoders.Decoder:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)] if adds_space else steps)


def scores_by_rank(tokens: Sequence[str], ranked: Iterable[str]) -> list[float]:
    """Returns SentencePiece's scores for `tokens`, given the order in which they are merged.

    Runs of spaces come last and tie in SentencePiece, which an order alone cannot say.
    """
    scores: dict[str, float] = {}
    for rank, token in enumerate(ranked):
        scores.setdefault(token, -float(rank) if token.strip(SPACE) else -1e9)
    return [scores.get(token, -1e9) for token in tokens]


@dataclass
class Vocabulary:
    """Holds the tokens and the rules from which a tokenizer is built."""

    tokens: list[str]
    kinds: list[int]
    # Byte-level BPE has a splitting and merges; SentencePiece has scores.
    splitting: str | None = None
    merges: Sequence[tuple[str, str]] = ()
    scores: Sequence[float] = ()
    adds_space: bool = False  # before the text, and after each special token
    # With a scheme, no space is added to a text that begins with one. "first" adds none after a
    # special token either.
    prepend_scheme: str | None = None
    normalization: Normalization = field(default_factory=Normalization)
    prefix: list[int] = field(default_factory=list)  # BOS, if it is added
    suffix: list[int] = field(default_factory=list)
    # These added tokens swallow the whitespace before them, or after them.
    lstrip_tokens: Collection[int] = ()
    rstrip_tokens: Collection[int] = ()
    merges_by_rank: bool = False  # It has SentencePiece's pieces but goes by `merges`, as Gemma 4.

    def backend(self) -> tokenizers.Tokenizer:
        """Builds the tokenizer. If the lists do not fit each other, it raises whatever the
        `tokenizers` library does.
        """
        ids = dict(zip(self.tokens[::-1], reversed(range(len(self.tokens))), strict=True))
        if self.splitting is None:
            backend = self._sentencepiece(ids)
        else:
            splitting = SPLITTINGS[self.splitting]
            bpe = models.BPE(ids, list(self.merges), ignore_merges=splitting.prefers_whole_words)
            backend = tokenizers.Tokenizer(bpe)
            backend.pre_tokenizer = splitting.pre_tokenizer()
            backend.decoder = decoders.ByteLevel()
        self.normalization.apply_to(backend)
        added = [token for token, kind in enumerate(self.kinds) if kind in ADDED_KINDS]
        backend.add_tokens(list(map(self._added, added)))
        backend.post_processor = framing(
            *({self.tokens[token]: token for token in end} for end in (self.prefix, self.suffix))
        )
        return backend

    def _added(self, token: int) -> AddedToken:
        is_special = self.kinds[token] != Kind.USER_DEFINED
        return AddedToken(
            self.tokens[token],
            special=is_special,
            # ModernBERT's runs of spaces are found only after its special tokens.
            normalized=self.splitting == "modern-bert" and not is_special,
            lstrip=token in self.lstrip_tokens,
            rstrip=token in self.rstrip_tokens,
        )

    def _sentencepiece(self, ids: dict[str, int]) -> tokenizers.Tokenizer:
        has_unknown = Kind.UNKNOWN in self.kinds
        unknown = self.tokens[self.kinds.index(Kind.UNKNOWN)] if has_unknown else None
        merges = list(self.merges) if self.merges_by_rank else self._merges_by_score(ids)
        bpe = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        backend = tokenizers.Tokenizer(bpe)
        if self.adds_space and self.prepend_scheme:
            scheme = self.prepend_scheme
            backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=False)
        else:
            backend.normalizer = normalizers.Sequence(
                [normalizers.Prepend(SPACE)] * self.adds_space + [normalizers.Replace(" ", SPACE)]
            )
        backend.decoder = sentencepiece_decoder(self.adds_space)
        return backend

    def _merges_by_score(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        """Returns the BPE merges that the scores imply.

        SentencePiece joins the neighbours that make the best token, the leftmost among equals.
        Ranking longer left parts first comes to the same in a run of spaces, where scores tie.
        """
        ranked = sorted(
            (-score, -cut, token)
            for token, kind, score in zip(self.tokens, self.kinds, self.scores, strict=True)
            if kind == Kind.NORMAL
            for cut in range(1, min(len(token), 256))
            if token[:cut] in ids and token[cut:] in ids
        )
        return [(token[:-cut], token[-cut:]) for _, cut, token in ranked]
