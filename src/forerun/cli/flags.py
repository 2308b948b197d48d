"""Defines the flags that commands share: LLM's arguments and SamplingParams' fields."""

import argparse
import json
import os
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

from forerun.engine import Engine
from forerun.images import read_image
from forerun.llm import LLM, engine_of
from forerun.parallel.launcher import launched
from forerun.sampling.params import SamplingParams
from forerun.tasks import Task


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"{text!r:.80} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"{text!r:.80} is not a JSON object")
    return value


def integers(text: str) -> list[int]:
    try:
        return [int(part) for part in re.split(r"[,\s]+", text.strip("[] "))]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r:.80} is not a list such as 20,65") from None


def path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r:.80} is not an integer of at least 1")
    return int(text)


def size(text: str) -> int:
    """Reads an integer that may have vLLM's suffixes: 8k is 8,000, and 8K is 8,192."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgt])|(\d+)([KMGT])", text.strip()):
        number, suffix = filter(None, match.groups())
        base = 1000 if suffix.islower() else 1024
        return int(Fraction(number) * base ** ("kmgt".index(suffix.lower()) + 1))
    try:
        return int(text)
    except ValueError:
        message = f"{text!r:.80} is not a number such as 8000, 8k (8,000) or 8K (8,192)"
        raise argparse.ArgumentTypeError(message) from None


def size_or_auto(text: str) -> int:
    """Reads auto as -1, which is vLLM's way to ask for whatever fits."""
    return -1 if text.strip().lower() == "auto" else size(text)


def json_object_or_pairs(text: str) -> dict[str, Any]:
    """Reads JSON, or vLLM's earlier image=2,video=0."""
    if re.fullmatch(r"(\w+=\d+,?)+", text):
        return {key: int(count) for key, count in re.findall(r"(\w+)=(\d+)", text)}
    return json_object(text)


def json_object_or_level(text: str) -> dict[str, Any]:
    return {"level": int(text)} if text.isdecimal() else json_object(text)


# This maps a flag's name to its parser (`bool` for a switch, `list` for a repeated flag) and help.
Flags = Mapping[str, tuple[Callable[[str], Any], str]]

MODEL_FLAGS: Flags = {
    "tokenizer": (str, "a folder or hub id, if not the model's"),
    "revision": (str, "a branch, tag or commit on the hub"),
    "download_dir": (str, "where downloads are kept, if not in the Hugging Face cache"),
    "hf_token": (str, "a token for the hub, if not the saved one or HF_TOKEN"),
    "chat_template": (str, "a Jinja template, or a file that holds one"),
    "dtype": (str, "weight storage: auto, float16, bfloat16 or float32"),
    "quantization": (str, "q8_0 or q4_0; without it, the weights stay as stored"),
    "load_format": (str, "dummy fills the weights at random, and needs only a config"),
    "runner": (str, "pooling makes a decoder embed; by default, the checkpoint tells"),
    "max_model_len": (size_or_auto, "the most tokens of a prompt and its output, as 8192 or 8K"),
    "max_num_seqs": (int, "the most sequences in a step"),
    "max_num_batched_tokens": (size, "the most tokens in a step"),
    "block_size": (int, "tokens in a page of the cache, a multiple of 16"),
    "num_gpu_blocks_override": (int, "pages in the cache"),
    "kv_cache_memory_bytes": (size, "the size of the cache, such as 2G"),
    "kv_cache_dtype": (str, "auto is float16; int8 takes a little over half the memory"),
    "enable_prefix_caching": (bool, "reuse the pages of earlier prompts (on by default)"),
    "prefix_cache_dir": (str, "a folder in which those pages outlive the process"),
    "prefix_cache_dir_bytes": (size, "the most that the folder holds (10G)"),
    "split_special_tokens": (bool, "a message's text makes no control tokens (on by default)"),
    "generation_config": (str, "vllm ignores the model's sampling defaults"),
    "mmproj": (str, "a GGUF model's projector file, if it does not lie beside that"),
    "limit_mm_per_prompt": (
        json_object_or_pairs,
        "the most images of a prompt, as '{\"image\": 2}'",
    ),
    "mm_processor_kwargs": (json_object, "settings that replace those of the image processor"),
    "enable_lora": (bool, "let requests name LoRA adapters"),
    "max_lora_rank": (int, "refuse adapters of a higher rank"),
    "tensor_parallel_size": (int, "ranks that share the model; under mpiexec, all of them"),
    "backend": (str, "cpu, triton, eager or a plug-in's name; by default the device's fastest"),
    "device": (str, "auto, or PyTorch's name for one, such as cpu, cuda:1, xpu or mps"),
    "gpu_memory_utilization": (float, "the most of a GPU's memory to take, from 0 to 1"),
    "enforce_eager": (bool, "run op by op, and not as one kernel"),
    "custom_ops": (str, "the ops that run on tuned kernels: all, none, +RMSNorm, all -RMSNorm"),
    "attention_backend": (str, "CPU, EAGER, TRITON or a plug-in's name"),
    "compilation_config": (json_object_or_level, argparse.SUPPRESS),
    "attention_config": (json_object, argparse.SUPPRESS),
    "num_threads": (int, "by default, the cores that this process may use"),
    "dump_plan": (str, "a folder that gets each plan as JSON"),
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
SHORT_FLAGS = {"quantization": ["-q"], "n": ["-n"], "tensor_parallel_size": ["-tp", "--tp"]}


def add_group(parser: argparse.ArgumentParser, title: str, flags: Flags) -> None:
    group = parser.add_argument_group(title)
    for name, (kind, description) in flags.items():
        options: dict[str, Any] = {"type": kind, "metavar": name.rpartition("_")[2].upper()}
        if kind is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif kind is list:
            options = {"action": "append", "metavar": "FILE" if name == "image" else "TEXT"}
        elif name == "hf_token":  # As in vLLM, the bare flag asks for the saved token.
            options |= {"nargs": "?", "const": True}
        spellings = [*SHORT_FLAGS.get(name, []), "--" + name.replace("_", "-")]
        group.add_argument(*spellings, dest=name, help=description, **options)


def add_model(
    parser: argparse.ArgumentParser, flags: Flags = MODEL_FLAGS, *, optional: bool = False
) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        nargs="?" if optional else None,
        help="a folder, a GGUF file, a hub id, or ID:Q4_K_M",
    )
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
    task: Task | None = Task.GENERATE,
) -> LLM:
    """Loads a model that can do any `task`. `speculation` is the method that flags may override."""
    speculative = speculative_config(args, speculation) if "spec_decode" in args else None
    llm = LLM(seed=seed, speculative_config=speculative, **model_arguments(args))
    if task:
        engine_of(llm).inputs.require(task)
    for backend in engine_of(llm).backends if args.recorder else ():
        args.recorder.attach(backend)
    return llm


def load_engine(
    args: argparse.Namespace,
    speculation: str = "none",
    seed: int | None = None,
    task: Task | None = Task.GENERATE,
) -> Engine:
    """Loads an engine for a command that steps it by itself."""
    return engine_of(load_llm(args, speculation, seed, task))


def refuse_adapter(llm: LLM, what: str) -> None:
    """Raises if the model comes with an adapter, which what it is compared with would lack."""
    if engine_of(llm).inputs.adapters.default:
        raise ValueError(f"{what} needs a model without an adapter; merge the adapter first")


def sampling_params(args: argparse.Namespace, llm: LLM | None = None) -> SamplingParams:
    """Returns the flags over the model's defaults. Without a model, it only checks them."""
    defaults = engine_of(llm).inputs.model_defaults if llm else {}
    fields: dict[str, Any] = defaults | {"max_tokens": None} | given(args, SAMPLING_FLAGS)
    return SamplingParams(**fields)


def system_messages(args: argparse.Namespace) -> list[dict[str, str]]:
    return [] if args.system is None else [{"role": "system", "content": args.system}]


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
    return {
        "role": "user",
        "content": [*images, {"type": "text", "text": text}] if images else text,
    }
