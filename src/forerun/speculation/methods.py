"""Defines the table of proposers, by `method`."""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import NamedTuple

from forerun.backends.step import Backend
from forerun.checkpoints.download import HubAccess
from forerun.checkpoints.folder import ConfigOnly
from forerun.checkpoints.locate import locate
from forerun.config.speculative import SpeculativeConfig
from forerun.errors import check_choice
from forerun.models.speculator import is_speculator
from forerun.quantization.formats import QUANTIZATIONS
from forerun.runner.loading import start_beside
from forerun.runner.model import Model
from forerun.runner.runner import Runner
from forerun.runner.speculator import SpeculatorModel, SpeculatorRunner
from forerun.speculation.draft_model import DraftModelProposer
from forerun.speculation.lookahead import LookaheadProposer
from forerun.speculation.ngram import NgramProposer
from forerun.speculation.protocol import Proposer
from forerun.speculation.speculator import SpeculatorProposer
from forerun.speculation.suffix import SuffixProposer
from forerun.text.loading import has_tokenizer, load_tokenizer
from forerun.text.tokenizer import Tokenizer, require_same_tokenizer


class Proposers(NamedTuple):
    proposers: list[Proposer]
    backends: Sequence[Backend] = ()  # that run their models


class ProposerFactory(NamedTuple):
    """Builds a method's proposers. Its files have passed their checks, but no weight is read."""

    build: Callable[[Runner], Proposers]  # from the target's runner
    longest_draft: int = 15  # With the newest token, the rows of one plan.
    weight_bytes: int = 0
    needs_hidden_states: bool = False


class Method(NamedTuple):
    """A Method is one kind of speculation: how to prepare it, and the config keys that it takes."""

    prepare: Callable[[SpeculativeConfig, Model, Tokenizer], ProposerFactory]  # with the target's
    keys: tuple[str, ...]


def lookup_range(config: SpeculativeConfig) -> tuple[int, int]:
    """Returns the shortest and the longest match."""
    longest = config.prompt_lookup_max or max(8, config.prompt_lookup_min or 0)
    return config.prompt_lookup_min or min(2, longest), longest


def _ngram(config: SpeculativeConfig) -> list[Proposer]:
    return [NgramProposer(*lookup_range(config))]


def _auto(config: SpeculativeConfig) -> list[Proposer]:
    """Returns suffix decoding, with prompt lookup only if asked for, since it finds no more."""
    lookup = _ngram(config) if config.given.intersection(LOOKUP_KEYS) else []
    return [SuffixProposer(config), *lookup]


def _lookahead(config: SpeculativeConfig) -> list[Proposer]:
    return [LookaheadProposer(config.ngram_size, config.window_size)]


def _model_free(
    build: Callable[[SpeculativeConfig], list[Proposer]], keys: tuple[str, ...], longest: int = 15
) -> Method:
    return Method(
        lambda config, *_: ProposerFactory(lambda _: Proposers(build(config)), longest), keys
    )


def _draft_model(config: SpeculativeConfig, target: Model, tokenizer: Tokenizer) -> ProposerFactory:
    assert config.model is not None
    path = locate(config.model, config.revision, weights=False, access=target.access)
    if has_tokenizer(path):  # A model made for drafting may come without one.
        require_same_tokenizer(tokenizer, load_tokenizer(path), f"the draft model {config.model}")
    draft = Model.load(
        config.model,
        config.revision,
        "auto",
        config.quantization,
        is_dummy=target.is_dummy,
        access=target.access,
    )

    def build(main: Runner) -> Proposers:
        runner = start_beside(main, draft)
        proposer = DraftModelProposer(runner, stops_when_unsure=config.adaptive)
        return Proposers([proposer], [runner.backend])

    return ProposerFactory(build, 7, draft.layout.size)


def _speculator(config: SpeculativeConfig, target: Model, _: Tokenizer) -> ProposerFactory:
    assert config.model is not None
    dtype, quantization = "auto", config.quantization
    if "quantization" not in config.given and not target.is_quantized:
        dtype, quantization = target.format_name, None
    elif "quantization" not in config.given and target.format_name in QUANTIZATIONS:
        quantization = target.format_name
    model = SpeculatorModel.load(
        config.model, config.revision, target, dtype, quantization, not config.skip_model_check
    )
    steps = model.shape.steps
    if (config.num_speculative_tokens or 0) > steps and not config.enable_suffix_decoding:
        raise ValueError(
            f"num_speculative_tokens is {config.num_speculative_tokens}, "
            f"but the speculator {config.model} predicts {steps} tokens (its n_predict)"
        )

    def build(main: Runner) -> Proposers:
        rows = min(main.max_rows, main.config.max_num_seqs)
        runner = SpeculatorRunner(model, main.platform, rows, main.num_threads)
        suffix = [SuffixProposer(config)] if config.enable_suffix_decoding else []
        proposer = SpeculatorProposer(runner, stops_when_unsure=config.adaptive)
        return Proposers([proposer, *suffix], list(runner.backends.values()))

    longest = max(steps, 15 * config.enable_suffix_decoding)
    return ProposerFactory(build, longest, model.layout.size, needs_hidden_states=True)


COMMON_KEYS = ("num_speculative_tokens", "adaptive")
LOOKUP_KEYS = ("prompt_lookup_min", "prompt_lookup_max")
SUFFIX_KEYS = tuple(f.name for f in fields(SpeculativeConfig) if f.name.startswith("suffix_"))
MODEL_KEYS = ("model", "revision", "quantization")
METHODS = {
    "auto": _model_free(_auto, SUFFIX_KEYS + LOOKUP_KEYS),
    "ngram": _model_free(_ngram, LOOKUP_KEYS),
    "suffix": _model_free(lambda config: [SuffixProposer(config)], SUFFIX_KEYS),
    "lookahead": _model_free(_lookahead, ("ngram_size", "window_size"), longest=127),
    "draft_model": Method(_draft_model, MODEL_KEYS),
    "mlp_speculator": Method(
        _speculator, (*MODEL_KEYS, "enable_suffix_decoding", "skip_model_check", *SUFFIX_KEYS)
    ),
    "custom": _model_free(lambda config: [config.proposer], ("proposer",)),
}


def method_of(config: SpeculativeConfig, access: HubAccess | None = None) -> Method:
    """Returns the method that is asked for, and raises if a key is missing or is another's."""
    if config.model is not None and config.method == "draft_model":
        path = locate(config.model, config.revision, weights=False, access=access)
        if path.is_dir() and is_speculator(ConfigOnly(path).config):
            config = replace(config, method="mlp_speculator")
    method = METHODS[check_choice("the speculative method", config.method, METHODS)]
    if foreign := config.given.difference(method.keys, COMMON_KEYS):
        raise ValueError(f"the speculative method {config.method} does not take {min(foreign)}")
    if missing := {"model", "proposer"}.intersection(method.keys) - config.given:
        raise ValueError(f"the speculative method {config.method} needs a {missing.pop()}")
    return method
