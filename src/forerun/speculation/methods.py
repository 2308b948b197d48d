"""The table of proposers, by `method`."""

from collections.abc import Callable
from dataclasses import fields
from typing import NamedTuple

from forerun.config.speculative import SpeculativeConfig
from forerun.errors import check_choice
from forerun.runner.runner import Runner
from forerun.speculation.draft_model import DraftModelProposer
from forerun.speculation.lookahead import LookaheadProposer
from forerun.speculation.ngram import NgramProposer
from forerun.speculation.protocol import Proposer
from forerun.speculation.suffix import SuffixProposer


class Method(NamedTuple):
    # From the config and, if the method has the key "model", that model's runner.
    build: Callable[[SpeculativeConfig, Runner | None], list[Proposer]]
    keys: tuple[str, ...]
    longest_draft: int = 15  # With the row of the newest token, a whole tile.


def _ngram(config: SpeculativeConfig, _: Runner | None) -> list[Proposer]:
    longest = config.prompt_lookup_max or max(8, config.prompt_lookup_min or 0)
    return [NgramProposer(config.prompt_lookup_min or min(2, longest), longest)]


def _suffix(config: SpeculativeConfig, _: Runner | None) -> list[Proposer]:
    return [SuffixProposer(config)]


def _lookahead(config: SpeculativeConfig, _: Runner | None) -> list[Proposer]:
    return [LookaheadProposer(config.ngram_size, config.window_size)]


def _auto(config: SpeculativeConfig, _: Runner | None) -> list[Proposer]:
    """Suffix decoding finds all that prompt lookup does, so that joins only if it is asked for."""
    lookup = _ngram(config, None) if config.given.intersection(LOOKUP_KEYS) else []
    return _suffix(config, None) + lookup


def _draft_model(config: SpeculativeConfig, runner: Runner | None) -> list[Proposer]:
    assert runner is not None
    return [DraftModelProposer(runner, stops_when_unsure=config.adaptive)]


COMMON_KEYS = ("num_speculative_tokens", "adaptive")
LOOKUP_KEYS = ("prompt_lookup_min", "prompt_lookup_max")
SUFFIX_KEYS = tuple(f.name for f in fields(SpeculativeConfig) if f.name.startswith("suffix_"))
METHODS = {
    "auto": Method(_auto, SUFFIX_KEYS + LOOKUP_KEYS),
    "ngram": Method(_ngram, LOOKUP_KEYS),
    "suffix": Method(_suffix, SUFFIX_KEYS),
    "lookahead": Method(_lookahead, ("ngram_size", "window_size"), longest_draft=127),
    "draft_model": Method(_draft_model, ("model", "revision", "quantization"), longest_draft=7),
    "custom": Method(lambda config, _: [config.proposer], ("proposer",)),
}


def method_of(config: SpeculativeConfig) -> Method:
    """Raises if a key is missing, or belongs to another method."""
    method = METHODS[check_choice("the speculative method", config.method, METHODS)]
    if foreign := config.given.difference(method.keys, COMMON_KEYS):
        raise ValueError(f"the speculative method {config.method} does not take {min(foreign)}")
    if missing := {"model", "proposer"}.intersection(method.keys) - config.given:
        raise ValueError(f"the speculative method {config.method} needs a {missing.pop()}")
    return method
