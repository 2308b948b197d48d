"""Defines the table of proposers, by `method`."""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import NamedTuple

from forerun.backends.backend import Backend
from forerun.checkpoints.download import HubAccess
from forerun.checkpoints.folder import CONFIG_FILE, ConfigOnly
from forerun.checkpoints.gguf.checkpoint import GgufCheckpoint
from forerun.checkpoints.locate import locate
from forerun.config.speculative import SpeculativeConfig
from forerun.errors import ModelError, check_choice, logger
from forerun.models.drafters import dflash, eagle3
from forerun.models.speculator import is_speculator
from forerun.quantization.formats import QUANTIZATIONS
from forerun.runner.layer_states import StateReader
from forerun.runner.model import Model
from forerun.runner.runner import Runner
from forerun.speculation.draft_model import DraftModelProposer
from forerun.speculation.drafters.model import (
    Builder,
    DrafterModel,
    DrafterSource,
    mtp_part,
    target_of,
)
from forerun.speculation.drafters.runner import DrafterRunner
from forerun.speculation.drafters.speculator import SpeculatorModel, SpeculatorRunner
from forerun.speculation.from_states import BlockProposer, ChainProposer
from forerun.speculation.lookahead import LookaheadProposer
from forerun.speculation.ngram import NgramProposer
from forerun.speculation.prefill_budget import Prefiller
from forerun.speculation.protocol import Proposer
from forerun.speculation.speculator import SpeculatorProposer
from forerun.speculation.suffix import SuffixProposer
from forerun.text.loading import has_tokenizer, load_tokenizer
from forerun.text.tokenizer import Tokenizer, require_same_tokenizer

LONGEST_DRAFT = 15  # With the newest token, these are the rows of one plan.
LONGEST_CHAIN = 7


class Proposers(NamedTuple):
    """Holds a method's proposers. Those that run no model are asked first."""

    model_free: list[Proposer]
    of_model: Proposer | None = None
    backends: Sequence[Backend] = ()  # that run that model
    prefiller: Prefiller | None = None
    state_reader: StateReader | None = None


class ProposerFactory(NamedTuple):
    """Builds a method's proposers. Its files have passed their checks, but no weight is read."""

    config: SpeculativeConfig
    build: Callable[[Runner], Proposers]  # from the target's runner
    longest_draft: int = LONGEST_DRAFT
    weight_bytes: int = 0  # on the target's platform
    drafter: DrafterModel | None = None  # that reads the target's states
    speculator: SpeculatorModel | None = None  # that reads the target's last hidden states
    draft: Model | None = None  # a draft model, which is placed with the target

    @property
    def may_go_without(self) -> bool:
        """Says whether nobody has asked for its drafter."""
        return self.config.method == "auto"

    def built(self, main: Runner) -> Proposers:
        """Builds the proposers. `auto` goes without an MTP layer that cannot run."""
        try:
            if self.drafter and not main.placement.has_drafter:
                raise ModelError("it would leave the GPU too little room for the context")
            return self.build(main)
        except (ModelError, OSError) as error:
            if not self.may_go_without:
                raise
            logger.warning("the MTP layer is not used: %s", error)
            return Proposers(_lookups(self.config))


class Target(NamedTuple):
    """Holds what a method is prepared for."""

    model: Model
    tokenizer: Tokenizer
    hosts_drafters: bool  # Its backend would run them too.


class Method(NamedTuple):
    """A Method is one kind of speculation: how to prepare it, and the config keys that it takes."""

    prepare: Callable[[SpeculativeConfig, Target], ProposerFactory]
    keys: tuple[str, ...]
    required: tuple[str, ...] = ()


def lookup_range(config: SpeculativeConfig) -> tuple[int, int]:
    """Returns the shortest and the longest match."""
    longest = config.prompt_lookup_max or max(8, config.prompt_lookup_min or 0)
    return config.prompt_lookup_min or min(2, longest), longest


def _ngram(config: SpeculativeConfig) -> list[Proposer]:
    return [NgramProposer(*lookup_range(config))]


def _lookups(config: SpeculativeConfig) -> list[Proposer]:
    """Returns suffix decoding, with prompt lookup only if asked for, since it finds no more."""
    lookup = _ngram(config) if config.given.intersection(LOOKUP_KEYS) else []
    return [SuffixProposer(config), *lookup]


def _suffix_if_enabled(config: SpeculativeConfig) -> list[Proposer]:
    return _lookups(config) if config.enable_suffix_decoding else []


def _lookahead(config: SpeculativeConfig) -> list[Proposer]:
    return [LookaheadProposer(config.ngram_size, config.window_size)]


def _model_free(
    build: Callable[[SpeculativeConfig], list[Proposer]],
    keys: tuple[str, ...],
    longest: int = LONGEST_DRAFT,
) -> Method:
    return Method(
        lambda config, *_: ProposerFactory(config, lambda _: Proposers(build(config)), longest),
        keys,
    )


def _draft_model(config: SpeculativeConfig, given: Target) -> ProposerFactory:
    assert config.model is not None
    target, tokenizer, _ = given
    path = locate(config.model, config.revision, weights=False, access=target.access)
    if has_tokenizer(path):  # A model made for drafting may come without one.
        require_same_tokenizer(tokenizer, load_tokenizer(path), f"the draft model {config.model}")
    draft = Model.to_generate(
        config.model,
        revision=config.revision,
        quantization=config.quantization,
        load_format="dummy" if target.is_dummy else None,
        download_dir=target.access.download_dir,
        hf_token=target.access.hf_token,
    )

    def build(main: Runner) -> Proposers:
        assert main.placement.draft
        runner = Runner(main.placement.draft)
        proposer = DraftModelProposer(runner)
        return Proposers(_suffix_if_enabled(config), proposer, [runner.backend], proposer)

    longest = LONGEST_DRAFT if config.enable_suffix_decoding else LONGEST_CHAIN
    return ProposerFactory(config, build, longest, draft.layout.size, draft=draft)


def _speculator(config: SpeculativeConfig, given: Target) -> ProposerFactory:
    assert config.model is not None
    target, dtype, quantization = given.model, "auto", config.quantization
    if "quantization" not in config.given and not target.is_quantized:
        dtype, quantization = target.format_name, None
    elif "quantization" not in config.given and target.format_name in QUANTIZATIONS:
        quantization = target.format_name
    checks = not config.skip_model_check
    model = SpeculatorModel.load(config.model, config.revision, target, dtype, quantization, checks)
    steps = model.shape.steps
    if (config.num_speculative_tokens or 0) > steps and not config.enable_suffix_decoding:
        raise ValueError(
            f"num_speculative_tokens is {config.num_speculative_tokens}, "
            f"but the speculator {config.model} predicts {steps} tokens (its n_predict)"
        )

    def build(main: Runner) -> Proposers:
        rows = min(main.max_rows, main.config.max_num_seqs)
        runner = SpeculatorRunner(model, main.platform, rows, main.num_threads)
        proposer = SpeculatorProposer(runner)
        return Proposers(_suffix_if_enabled(config), proposer, list(runner.backends.values()))

    longest = max(steps, LONGEST_DRAFT if config.enable_suffix_decoding else 0)
    return ProposerFactory(config, build, longest, model.layout.size, speculator=model)


def _source(config: SpeculativeConfig, target: Model) -> DrafterSource:
    is_small = "quantization" not in config.given and target.format_name == "q4_0"
    quantization = "q4_0" if is_small else config.quantization
    return DrafterSource(config.model, config.revision, quantization, not config.skip_model_check)


def _from_states(config: SpeculativeConfig, model: DrafterModel) -> ProposerFactory:
    block = model.graphs.block
    longest = block.size - block.first_row if block else LONGEST_CHAIN

    def build(main: Runner) -> Proposers:
        runner = DrafterRunner(model, main)
        proposer = (BlockProposer if block else ChainProposer)(runner, main, config.adaptive)
        backends = list(runner.backends.values())
        return Proposers(_suffix_if_enabled(config), proposer, backends, None, proposer.cache)

    longest = max(longest, LONGEST_DRAFT if config.enable_suffix_decoding else 0)
    return ProposerFactory(config, build, longest, drafter=model)


def _mtp(config: SpeculativeConfig, target: Target) -> ProposerFactory:
    return _from_states(config, DrafterModel.of_mtp(_source(config, target.model), target.model))


def _published(build: Builder) -> Method:
    def prepare(config: SpeculativeConfig, target: Target) -> ProposerFactory:
        source = _source(config, target.model)
        return _from_states(config, DrafterModel.load(build, source, target.model))

    return Method(prepare, (*MODEL_KEYS, "skip_model_check"), required=("model",))


def _auto(config: SpeculativeConfig, target: Target) -> ProposerFactory:
    """Returns suffix decoding, and any MTP layer that can run where its model does."""
    model = target.model
    if target.hosts_drafters and mtp_part(model.checkpoint, target_of(model).num_layers):
        try:
            return _mtp(replace(config, enable_suffix_decoding=True), target)
        except ModelError as error:
            logger.warning("the MTP layer is not used: %s", error)
    return ProposerFactory(config, lambda _: Proposers(_lookups(config)))


COMMON_KEYS = ("num_speculative_tokens", "adaptive")
LOOKUP_KEYS = ("prompt_lookup_min", "prompt_lookup_max")
SUFFIX_KEYS = tuple(f.name for f in fields(SpeculativeConfig) if f.name.startswith("suffix_"))
MODEL_KEYS = ("model", "revision", "quantization", "enable_suffix_decoding", *SUFFIX_KEYS)
METHODS = {
    "auto": Method(_auto, SUFFIX_KEYS + LOOKUP_KEYS),
    "ngram": _model_free(_ngram, LOOKUP_KEYS),
    "suffix": _model_free(lambda config: [SuffixProposer(config)], SUFFIX_KEYS),
    "lookahead": _model_free(_lookahead, ("ngram_size", "window_size"), longest=127),
    "draft_model": Method(_draft_model, MODEL_KEYS, required=("model",)),
    "mlp_speculator": Method(_speculator, (*MODEL_KEYS, "skip_model_check"), required=("model",)),
    "mtp": Method(_mtp, MODEL_KEYS),
    "eagle3": _published(eagle3.build),
    "dflash": _published(dflash.build),
    "custom": _model_free(lambda config: [config.proposer], ("proposer",))._replace(
        required=("proposer",)
    ),
}
RECOGNIZERS = {
    "dflash": dflash.is_dflash,
    "eagle3": eagle3.is_eagle3,
    "mlp_speculator": is_speculator,
}


def _implied_method(path: Path) -> str | None:
    """Returns the method that a drafter's own files say it is for, unless it is a plain model."""
    if path.is_file():
        return "mtp" if GgufCheckpoint(path).is_only_mtp else None
    if not (path / CONFIG_FILE).is_file():
        return None
    config = ConfigOnly(path).config
    return next((name for name, fits in RECOGNIZERS.items() if fits(config)), None)


def method_of(config: SpeculativeConfig, access: HubAccess | None = None) -> Method:
    """Returns the method that is asked for, and raises if a key is missing or is another's."""
    name = check_choice("the speculative method", config.method, METHODS)
    if config.model is not None and name in ("draft_model", *RECOGNIZERS):
        path = locate(config.model, config.revision, weights=False, access=access)
        implied = _implied_method(path) or name
        if name not in ("draft_model", implied):
            raise ValueError(f"{config.model} is for the method {implied}, and not for {name}")
        name = implied
    method = METHODS[name]
    if foreign := config.given.difference(method.keys, COMMON_KEYS):
        raise ValueError(f"the speculative method {name} does not take {min(foreign)}")
    if missing := set(method.required) - config.given:
        raise ValueError(f"the speculative method {name} needs a {missing.pop()}")
    return method
