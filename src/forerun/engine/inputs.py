"""Checks a prompt and its parameters against the model, and makes a request of them."""

import itertools
import os
import random
from collections.abc import Hashable, Iterable, Mapping, Sequence, Sized
from typing import Any, NamedTuple

from forerun.capabilities import Capability
from forerun.config.arguments import EngineArgs
from forerun.engine.adapters import Adapters
from forerun.engine.completion import Completion
from forerun.engine.images import ImageInputs
from forerun.engine.request import Prompt, Request
from forerun.errors import ParameterError, PromptTooLongError, check_int
from forerun.runner.model import Model
from forerun.runner.runner import Runner
from forerun.sampling.generation_config import Generation, read_generation, valid_defaults
from forerun.sampling.grammar import GrammarCompiler
from forerun.sampling.guide import Continuation, Guide, Rules
from forerun.sampling.params import SamplingParams
from forerun.sampling.sampler import Sampler
from forerun.text.detokenizer import Detokenizer
from forerun.text.tokenizer import Tokenizer

MEDIA = "multi_modal_data"
TOKEN_LISTS = ("stop_token_ids", "allowed_token_ids", "logit_bias")


def _images_in(media: object) -> Sequence[object]:
    if not isinstance(media, Mapping) or media.keys() - {"image"}:
        raise ParameterError(f"{MEDIA} must be {{'image': an image or a list of them}}", MEDIA)
    images = media.get("image", [])
    return images if isinstance(images, list | tuple) else [images]


def generation_of(model: Model, config: EngineArgs) -> Generation:
    """Returns the model's sampling defaults and bans, and raises if it asks for more."""
    takes_defaults = config.generation_config == "auto" and not model.pooling
    dropped = {key for key, value in (config.hf_overrides or {}).items() if value is None}
    stated = {k: v for k, v in model.checkpoint.generation_config.items() if k not in dropped}
    generation = read_generation(stated, model.config, model.vocabulary, takes_defaults)
    if not (model.modelfile and takes_defaults):
        return generation
    stored = valid_defaults(model.modelfile.sampling(), model.name)
    return generation._replace(defaults=generation.defaults | stored)


class CheckedParams(NamedTuple):
    """Holds sampling parameters that fit the model. Any number of requests can share them."""

    params: SamplingParams
    sampler: Sampler


class InputProcessor:
    """Turns prompts and parameters into requests, on any thread and without holding up a step."""

    def __init__(
        self,
        runner: Runner,
        tokenizer: Tokenizer,
        adapters: Adapters,
        images: ImageInputs,
        counts_drafts: bool,
    ) -> None:
        model, config, self.adapters = runner.model, runner.config, adapters
        self._tokenizer, self._vocabulary = tokenizer, model.vocabulary
        self.max_model_len, self._counts_drafts = runner.max_model_len, counts_drafts
        self._seeds, self._seeded_process = random.Random(config.seed), os.getpid()
        self._ids, self._capability = itertools.count(), model.capability
        self.model_defaults, self.bans = generation_of(model, config)
        stops = self.special_among(model.modelfile.stops if model.modelfile else ())
        self.eos_tokens = frozenset([*model.eos_tokens(tokenizer.eos_token_id), *stops])
        self._grammars = GrammarCompiler(tokenizer.backend, model.vocabulary, self.eos_tokens)
        self.images = images

    def require(self, capability: Capability) -> None:
        """Raises an error that says what the model can do, unless it can do this."""
        self._capability.require(capability, "this model")

    def with_defaults(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Returns fields of SamplingParams over the model's defaults. A default minimum length
        gives way to a lower limit.
        """
        defaults, limit = dict(self.model_defaults), fields.get("max_tokens")
        if isinstance(limit, int) and 0 < limit < defaults.get("min_tokens", 0):
            defaults["min_tokens"] = limit
        return defaults | dict(fields)

    def special_among(self, stops: Iterable[str]) -> list[int]:
        """Returns the stop strings that are special tokens, which never show in the text."""
        tokenizer = self._tokenizer
        ids = [tokenizer.backend.token_to_id(each) for each in stops if each.isprintable()]
        return [t for t in ids if t in tokenizer.special_token_ids and t < self._vocabulary]

    @staticmethod
    def salt(given: object) -> str | None:
        if not isinstance(given, str | None):
            raise ParameterError(f"cache_salt must be a string, got {given!r:.80}", "cache_salt")
        return given

    def prompt(self, given: object) -> Prompt:
        """Reads a string, {"prompt": string} or {"prompt_token_ids": ids}, with any images."""
        salt = None
        if isinstance(given, Mapping):
            if unknown := given.keys() - {"prompt", "prompt_token_ids", "cache_salt", MEDIA}:
                raise ParameterError(f"a prompt's key {unknown.pop()!r} is not supported", "prompt")
            if (media := given.get(MEDIA)) is not None:
                plain = self.prompt({key: given[key] for key in given.keys() - {MEDIA}})
                return self.with_images(plain, _images_in(media))
            salt = self.salt(given.get("cache_salt"))
            if isinstance(tokens := given.get("prompt_token_ids"), Iterable):
                return Prompt(given.get("prompt"), self.token_ids("prompt_token_ids", tokens), salt)
            given = given.get("prompt", given)
        if not isinstance(given, str):
            raise ParameterError(
                f"a prompt must be a string or {{'prompt_token_ids': [...]}}, got {given!r:.80}",
                "prompt",
            )
        return self.text_prompt(given, salt=salt)

    def text_prompt(
        self, text: str, add_special_tokens: bool = True, salt: str | None = None
    ) -> Prompt:
        self.require(Capability.GENERATE)
        self.refuse_long_text(text)
        return Prompt(text, self._tokenizer.encode(text, add_special_tokens) if text else [], salt)

    def with_images(self, prompt: Prompt, images: Sequence[object]) -> Prompt:
        if not images:
            return prompt
        tokens, pieces = self.images.placed(prompt.tokens, images, prompt.salt)
        is_bidirectional = self.images.encoder and self.images.encoder.vision.rules.is_bidirectional
        spans = [(mark.begin, mark.end) for mark, _ in pieces if is_bidirectional]
        return prompt._replace(tokens=tokens, images=pieces, bidirectional_spans=spans)

    def check(self, given: SamplingParams) -> CheckedParams:
        if not isinstance(given, SamplingParams):
            raise ParameterError(f"sampling_params must be a SamplingParams, got {given!r:.80}")
        self.check_lengths(vars(given))
        params = given.clone()
        for name in TOKEN_LISTS:
            self.token_ids(name, [max(getattr(params, name) or [0])])
        ending_tokens = self.eos_tokens.union(params.stop_token_ids or ())
        banned = self._banned_runs(params.bad_words or ())
        return CheckedParams(params, Sampler(params, 0, 0, ending_tokens, banned, self.bans))

    def check_lengths(self, fields: Mapping[str, Any]) -> None:
        """Refuses lists of more token ids than there are, before any entry is looked at."""
        for name in TOKEN_LISTS:
            if isinstance(ids := fields.get(name), Sized) and len(ids) > self._vocabulary:
                raise ParameterError(
                    f"{name} has {len(ids)} entries, but the vocabulary has {self._vocabulary}",
                    name,
                )

    def request(
        self,
        prompt: Prompt,
        given: SamplingParams | CheckedParams,
        caller: Hashable = None,
        request_id: str | None = None,
        rules: Rules | None = None,
        **options: Any,
    ) -> Request:
        """Makes a request. Any `rules` take the place of the parameters' structured_outputs, and
        the `options` are further fields of `Request`.
        """
        self.require(Capability.GENERATE)
        checked = given if isinstance(given, CheckedParams) else self.check(given)
        room = self.room_after(prompt)
        return self.assembled(prompt, checked, room, caller, request_id, rules, **options)

    def assembled(
        self,
        prompt: Prompt,
        checked: CheckedParams,
        room: int,
        caller: Hashable,
        request_id: str | None = None,
        rules: Rules | None = None,
        **options: Any,
    ) -> Request:
        """Makes a request of any capability, whose samples may have up to `room` tokens."""
        params, sampler = checked
        prompt = prompt._replace(adapter=prompt.adapter or self.adapters.default)
        if prompt.images and prompt.adapter and prompt.adapter.adapts_images:
            raise ParameterError(
                "this adapter changes the image encoder too, which is not supported, so it takes "
                "only text. To read images with it, merge it into its base model with peft.",
                "lora_request",
            )
        self.token_ids("the token ids of the prompt", [max(prompt.tokens)])
        seed = self._new_seed() if params.seed is None or params.seed == -1 else params.seed
        if rules is None and params.structured_outputs:
            rules = Rules([Continuation((), params.structured_outputs)])
        eos_tokens = self.eos_tokens | (rules.endings if rules else frozenset())
        stops = params.stop_token_ids or ()
        completions = [
            Completion(
                index,
                params,
                min(params.max_tokens or room, room),
                eos_tokens,
                self._detokenizer(prompt, params, rules),
                rules and Guide(rules, self._grammars, self.eos_tokens, self._vocabulary, stops),
                self._counts_drafts,
            )
            for index in range(params.n)
        ]
        name = str(next(self._ids)) if request_id is None else request_id
        sampler = sampler.for_request(seed, len(prompt.tokens))
        return Request(name, prompt, params, sampler, completions, caller, **options)

    def room_after(self, prompt: Prompt) -> int:
        """Returns how many tokens can follow a prompt, and raises if none can."""
        if not prompt.tokens:
            raise ParameterError("the prompt is empty", "prompt")
        if len(prompt.tokens) >= self.max_model_len:
            raise self._too_long(str(len(prompt.tokens)))
        return self.max_model_len - len(prompt.tokens)

    def refuse_long_text(self, text: str) -> None:
        """Refuses a text whose beginning is too long already. Encoding megabytes takes seconds."""
        size = 8 * self.max_model_len
        while 2 * size < len(text):
            if (count := len(self._tokenizer.encode(text[:size], False))) > 2 * self.max_model_len:
                raise self._too_long(f"over {count}")
            size *= 2

    def _too_long(self, count: str) -> PromptTooLongError:
        return PromptTooLongError(
            # Agents know this error by its first words, and then shorten their history.
            f"This model's maximum context length is {self.max_model_len} tokens, but the prompt "
            f"has {count} tokens, which leaves no room for output within max_model_len "
            f"({self.max_model_len})",
            "prompt",
        )

    def token_ids(self, name: str, values: Iterable[object]) -> list[int]:
        return [check_int(f"each of {name}", value, 0, self._vocabulary - 1) for value in values]

    def _new_seed(self) -> int:
        """Draws a seed for a request that has none. A forked child draws from its own source."""
        if os.getpid() != self._seeded_process:
            self._seeds, self._seeded_process = random.Random(), os.getpid()
        return self._seeds.getrandbits(64)

    def _detokenizer(
        self, prompt: Prompt, params: SamplingParams, rules: Rules | None
    ) -> Detokenizer | None:
        if not params.detokenize:
            return None
        shown = rules.shown if rules else frozenset()
        return Detokenizer(self._tokenizer, prompt.tokens, params.skip_special_tokens, shown)

    def _banned_runs(self, words: Iterable[str]) -> set[tuple[int, ...]]:
        """Returns each word's tokens at the start of a line, and those after a space."""
        spellings = [lead + (word.lstrip() or word) for word in words for lead in ("", " ")]
        runs = {tuple(self._tokenizer.encode(text, add_special_tokens=False)) for text in spellings}
        return {run for run in runs if run and max(run) < self._vocabulary}
