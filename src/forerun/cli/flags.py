"""Defines the flags that commands share: LLM's arguments and SamplingParams' fields."""

import argparse
from typing import Any

from forerun.capabilities import Capability
from forerun.chat.conversation import Conversation
from forerun.config.arguments import ENGINE_FLAGS, MODEL_HELP
from forerun.config.flags import Flags as Flags
from forerun.config.flags import add_group as add_group
from forerun.config.flags import integers as integers
from forerun.config.flags import json_object as json_object
from forerun.config.flags import path as path
from forerun.config.flags import positive as positive
from forerun.config.flags import size as size
from forerun.engine import Engine
from forerun.images import read_image
from forerun.llm import LLM, engine_of
from forerun.parallel.launcher import launched
from forerun.sampling.params import SamplingParams

# A command has its own flags for the seed and for speculation.
MODEL_FLAGS: Flags = {
    **{n: flag for n, flag in ENGINE_FLAGS.items() if n not in ("seed", "speculative_config")},
    "custom_ops": (str, "the ops that run on tuned kernels: all, none, +RMSNorm, all -RMSNorm"),
}
SAMPLING_FLAGS: Flags = {
    "n": (int, "the number of samples"),
    "temperature": (float, "0 is greedy"),
    "top_p": (float, "keep the likeliest tokens that hold this much probability"),
    "top_k": (int, "keep this many tokens"),
    "min_p": (float, "keep tokens at least this likely, relative to the likeliest"),
    "seed": (int, "the same seed gives the same text"),
    "presence_penalty": (float, "taken off the logit of each token in the output"),
    "frequency_penalty": (float, "taken off for each time that it is there"),
    "repetition_penalty": (float, "above 1, discourages tokens of the prompt and output"),
    "repeat_last_n": (int, "the penalties count only so many of the latest tokens"),
    "max_tokens": (int, "without it, output runs to EOS or a full context"),
    "min_tokens": (int, "do not stop before this many tokens"),
    "stop": (list, "a string that ends the output; may be repeated"),
    "stop_token_ids": (integers, "ids that end the output, such as 2,198"),
    "ignore_eos": (bool, "go on past the end-of-sequence token"),
    "include_stop_str_in_output": (bool, "print the stop string too"),
    "skip_special_tokens": (bool, "leave special tokens out of the text (on by default)"),
    "detokenize": (bool, "print text (the default), not token ids"),
    "logprobs": (int, "list each token's logprob, with this many alternatives"),
    "prompt_logprobs": (int, "the same for the prompt's tokens"),
    "logit_bias": (json_object, "added to logits, such as '{\"198\": -5}'"),
    "allowed_token_ids": (integers, "the only ids that may be chosen"),
    "structured_outputs": (json_object, 'a json, regex, choice or grammar, as \'{"regex": "a+"}\''),
    "bad_words": (list, "a word that is never written; may be repeated"),
}
CHAT_FLAGS: Flags = {
    "system": (str, "the system message"),
    "chat_template_kwargs": (json_object, "further variables for the chat template, as JSON"),
}
IMAGE_FLAGS: Flags = {"image": (list, "an image's file, for the first message; may be repeated")}
SPECULATION_FLAGS: Flags = {
    "speculative_config": (json_object, "all settings, as JSON; the flags below override it"),
    "spec_decode": (str, "auto, ngram, suffix, lookahead, mtp or none"),
    "spec_length": (positive, "the most draft tokens in a step"),
    "ngram_size": (positive, "the longest match of ngram, or the n-grams of lookahead"),
    "draft_model": (str, "a smaller model with the same tokenizer, or a trained drafter"),
}
PROFILE_FLAGS: Flags = {"profile": (path, "write a trace for Perfetto here, and sum it up by op")}
REPLY_FLAGS: Flags = {"show_drafts": (bool, "colour the text that came from drafts")}


def add_model(
    parser: argparse.ArgumentParser, flags: Flags = MODEL_FLAGS, *, optional: bool = False
) -> None:
    parser.add_argument("model", metavar="MODEL", nargs="?" if optional else None, help=MODEL_HELP)
    add_group(parser, "model", flags)


def given(args: argparse.Namespace, flags: Flags) -> dict[str, Any]:
    return {name: value for name in flags if (value := getattr(args, name)) is not None}


def speculative_config(args: argparse.Namespace, default: str = "none") -> dict[str, Any]:
    """Returns the flags' `speculative_config`. `default` is the method if no flag speaks of it."""
    if not given(args, SPECULATION_FLAGS):
        return {"method": default}
    config = dict(args.speculative_config or {})
    short = {
        "method": args.spec_decode,
        "num_speculative_tokens": args.spec_length,
        "model": args.draft_model,
    }
    config |= {key: value for key, value in short.items() if value is not None}
    if args.ngram_size:
        is_lookahead = str(config.get("method")).lower() == "lookahead"
        config["ngram_size" if is_lookahead else "prompt_lookup_max"] = args.ngram_size
    return config


def model_arguments(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the arguments of `LLM` that the model's flags give."""
    arguments = {"model": args.model} | given(args, MODEL_FLAGS)
    if (ranks := launched()[0]) > 1:
        arguments.setdefault("tensor_parallel_size", ranks)
    if "custom_ops" in arguments:
        compilation = arguments.get("compilation_config", {})
        if "custom_ops" in compilation:
            raise ValueError("give custom_ops in --custom-ops or in --compilation-config, not both")
        arguments["compilation_config"] = compilation | {"custom_ops": arguments.pop("custom_ops")}
    return arguments


def load_llm(
    args: argparse.Namespace,
    speculation: str = "none",
    seed: int | None = None,
    capability: Capability | None = Capability.GENERATE,
) -> LLM:
    """Loads a model that has any `capability`. Flags may override the method of `speculation`."""
    speculative = speculative_config(args, speculation) if "spec_decode" in args else None
    llm = LLM(seed=seed, speculative_config=speculative, **model_arguments(args))
    if capability:
        engine_of(llm).inputs.require(capability)
    for backend in engine_of(llm).backends if args.recorder else ():
        args.recorder.attach(backend)
    return llm


def load_engine(args: argparse.Namespace, speculation: str = "none", **options: Any) -> Engine:
    """Loads an engine for a command that steps it by itself."""
    return engine_of(load_llm(args, speculation, **options))


def refuse_adapter(llm: LLM, what: str) -> None:
    """Raises if the model comes with an adapter, which what it is compared with would lack."""
    if engine_of(llm).inputs.adapters.default:
        raise ValueError(f"{what} needs a model without an adapter; merge the adapter first")


def sampling_params(args: argparse.Namespace, engine: Engine | None = None) -> SamplingParams:
    """Returns the flags over the model's defaults. Without a model, it only checks them."""
    limit = engine and engine.model.modelfile and engine.inputs.model_defaults.get("max_tokens")
    fields: dict[str, Any] = {"max_tokens": limit} | given(args, SAMPLING_FLAGS)
    return SamplingParams(**engine.inputs.with_defaults(fields) if engine else fields)


def conversation(args: argparse.Namespace, messages: list[dict[str, Any]]) -> Conversation:
    system = [] if args.system is None else [{"role": "system", "content": args.system}]
    return Conversation.of([*system, *messages], chat_template_kwargs=args.chat_template_kwargs)


def image_parts(args: argparse.Namespace) -> list[dict[str, Any]]:
    """Reads the files of --image, as parts of a message."""
    parts = []
    for name in args.image or ():
        if not path(name).is_file():
            raise ValueError(f"--image {name} is no file")
        try:
            parts.append({"type": "image_pil", "image_pil": read_image(path(name).read_bytes())})
        except ValueError as error:
            raise ValueError(f"--image {name}: {error}") from None
    return parts


def user_message(text: str, images: list[dict[str, Any]]) -> dict[str, Any]:
    content = [*images, {"type": "text", "text": text}] if images else text
    return {"role": "user", "content": content}
