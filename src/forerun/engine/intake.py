"""Checks a prompt and its parameters against the model, and makes a request of them."""

import itertools
import logging
import os
import random
from collections.abc import Iterable, Mapping
from typing import Any

from forerun.config.engine import EngineConfig
from forerun.engine.completion import Completion
from forerun.engine.request import Prompt, Request
from forerun.errors import check_int
from forerun.runner.model import Model
from forerun.sampling.grammar import GrammarCompiler
from forerun.sampling.params import SamplingParams
from forerun.sampling.sampler import Sampler
from forerun.text.detokenizer import Detokenizer
from forerun.text.tokenizer import Tokenizer

# generation_config.json's names for the fields of SamplingParams that it may set.
GENERATION_DEFAULTS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


def _defaults(generation: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {}
    for key, field in GENERATION_DEFAULTS.items():
        if generation.get(key) is not None:
            try:
                defaults[field] = getattr(SamplingParams(**{field: generation[key]}), field)
            except ValueError as error:
                logging.getLogger("forerun").warning("generation_config.json: %s; ignored", error)
    return defaults


class Intake:
    def __init__(
        self, model: Model, tokenizer: Tokenizer, max_model_len: int, config: EngineConfig
    ) -> None:
        self._tokenizer, self._vocabulary = tokenizer, model.vocabulary
        self.max_model_len = max_model_len
        self._seeds, self._seeded_process = random.Random(config.seed), os.getpid()
        self._ids = itertools.count()
        generation = model.checkpoint.generation_config
        self.model_defaults = _defaults(generation) if config.generation_config == "auto" else {}
        self.eos_tokens = frozenset(model.eos_tokens(tokenizer.eos_token_id))
        self._grammars = GrammarCompiler(tokenizer.backend, model.vocabulary, self.eos_tokens)

    def prompt(self, given: object) -> Prompt:
        """From a string, {"prompt": string} or {"prompt_token_ids": ids}."""
        salt = None
        if isinstance(given, Mapping):
            if unknown := given.keys() - {"prompt", "prompt_token_ids", "cache_salt"}:
                raise ValueError(f"a prompt's key {unknown.pop()!r} is not supported")
            if not isinstance(salt := given.get("cache_salt"), str | None):
                raise ValueError(f"cache_salt must be a string, got {salt!r:.80}")
            if isinstance(tokens := given.get("prompt_token_ids"), Iterable):
                return Prompt(given.get("prompt"), self.token_ids("prompt_token_ids", tokens), salt)
            given = given.get("prompt", given)
        if not isinstance(given, str):
            raise ValueError(
                f"a prompt must be a string or {{'prompt_token_ids': [...]}}, got {given!r:.80}"
            )
        return Prompt(given, self._tokenizer.encode(given) if given else [], salt)

    def request(self, prompt: Prompt, given: SamplingParams, is_beam: bool = False) -> Request:
        if not isinstance(given, SamplingParams):
            raise ValueError(f"sampling_params must be a SamplingParams, got {given!r:.80}")
        params = given.clone()
        room = self.room_after(prompt)
        self.token_ids("the prompt's token ids", [max(prompt.tokens)])
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            self.token_ids(name, getattr(params, name) or ())

        seed = self._new_seed() if params.seed in (None, -1) else params.seed
        assert seed is not None
        ending_tokens = self.eos_tokens.union(params.stop_token_ids or ())
        banned = self._banned_runs(params.bad_words or ())
        sampler = Sampler(params, seed, len(prompt.tokens), ending_tokens, banned)
        max_tokens = min(params.max_tokens or room, room)
        structure = params.structured_outputs
        guides = self._grammars.matchers(structure, params.n) if structure else None
        completions = [
            Completion(
                index,
                params,
                max_tokens,
                self.eos_tokens,
                self._detokenizer(prompt, params),
                guides[index] if guides else None,
            )
            for index in range(params.n)
        ]
        request = Request(str(next(self._ids)), prompt, params, sampler, completions, is_beam)
        if params.prompt_logprobs is not None:
            request.prompt_logprobs = [None]
        return request

    def room_after(self, prompt: Prompt) -> int:
        """How many tokens can follow. Raises if none can."""
        if not prompt.tokens:
            raise ValueError("the prompt is empty")
        if len(prompt.tokens) >= self.max_model_len:
            raise ValueError(
                f"the prompt has {len(prompt.tokens)} tokens, which leaves no room for output "
                f"within max_model_len ({self.max_model_len})"
            )
        return self.max_model_len - len(prompt.tokens)

    def token_ids(self, name: str, values: Iterable[object]) -> list[int]:
        return [check_int(f"each of {name}", value, 0, self._vocabulary - 1) for value in values]

    def _new_seed(self) -> int:
        """Draws a seed for a request that has none. A forked child draws from its own source."""
        if os.getpid() != self._seeded_process:
            self._seeds, self._seeded_process = random.Random(), os.getpid()
        return self._seeds.getrandbits(64)

    def _detokenizer(self, prompt: Prompt, params: SamplingParams) -> Detokenizer | None:
        if not params.detokenize:
            return None
        return Detokenizer(self._tokenizer, prompt.tokens, params.skip_special_tokens)

    def _banned_runs(self, words: Iterable[str]) -> set[tuple[int, ...]]:
        """A word has other tokens at the start of a line than after a space."""
        spellings = [lead + (word.lstrip() or word) for word in words for lead in ("", " ")]
        runs = {tuple(self._tokenizer.encode(text, add_special_tokens=False)) for text in spellings}
        return {run for run in runs if run and max(run) < self._vocabulary}
