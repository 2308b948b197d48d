"""Runs `generate` as a beam search, with --num-beams."""

import argparse
import time
from typing import Any

from forerun.chat.conversation import Conversation
from forerun.cli import flags
from forerun.cli.terminal import print_err, print_out
from forerun.engine import BlockingClient, Engine, search_beams
from forerun.errors import logger
from forerun.sampling.params import BeamSearchParams

# Beam search honours these sampling flags. It draws nothing, so any seed gives the same beams.
SEARCH_FLAGS = {"n", "max_tokens", "min_tokens", "ignore_eos", "include_stop_str_in_output", "seed"}
# Each of these asks for tokens to be drawn at random.
RANDOM_FLAGS = {"temperature", "top_p", "top_k", "min_p", "seed"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--num-beams", type=flags.positive, metavar="N", help="use beam search")
    parser.add_argument("--length-penalty", type=float, metavar="X", help="for beam search")


def settle_flags(args: argparse.Namespace) -> None:
    """Checks the other flags against --num-beams, which stays set only if there is a search."""
    if args.num_beams == 1:
        _decode_plainly(args)
    elif args.num_beams:
        _check_search(args)
    elif args.length_penalty is not None:
        raise ValueError("--length-penalty needs --num-beams")


def _decode_plainly(args: argparse.Namespace) -> None:
    """Turns one beam into plain decoding, which as in transformers is greedy unless asked to
    sample.
    """
    args.num_beams = None
    asked = flags.given(args, flags.SAMPLING_FLAGS)
    if not asked.keys() & RANDOM_FLAGS and asked.get("n", 1) == 1:
        args.temperature = 0.0
    if args.length_penalty is not None:
        logger.warning("--length-penalty has no effect on one beam")


def _check_search(args: argparse.Namespace) -> None:
    asked = flags.given(args, flags.SAMPLING_FLAGS)
    if asked.get("temperature") == 0:
        del asked["temperature"]
    if unused := asked.keys() - SEARCH_FLAGS:
        raise ValueError(f"{_flag(min(unused))} does not apply to beam search")
    if asked.get("n", 1) > args.num_beams:
        logger.warning("-n asks for more than the %d beams that there are", args.num_beams)
    for name, value in flags.given(args, {**flags.SPECULATION_FLAGS, **flags.REPLY_FLAGS}).items():
        if value not in ("none", False):
            logger.warning("%s goes unused, since beam search takes no drafts", _flag(name))
        setattr(args, name, None)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def search(engine: Engine, given: Any, args: argparse.Namespace) -> None:
    """Prints the best -n beams, then the figures of the best one."""
    is_chat = isinstance(given, Conversation)
    prompt = engine.chat_inputs.prompt(given) if is_chat else engine.inputs.prompt(given)
    length, tokenizer = len(prompt.tokens), engine.tokenizer
    params = BeamSearchParams(
        beam_width=args.num_beams,
        max_tokens=args.max_tokens or engine.max_model_len,
        min_tokens=args.min_tokens or 0,
        ignore_eos=bool(args.ignore_eos),
        include_stop_str_in_output=bool(args.include_stop_str_in_output),
        length_penalty=1.0 if args.length_penalty is None else args.length_penalty,
    )
    began = time.perf_counter()
    beams = search_beams(BlockingClient(engine), [prompt], params, False)[0].sequences
    seconds = time.perf_counter() - began
    for rank, beam in enumerate(beams[: args.n or 1], 1):
        if rank > 1:
            print(f"\n--- beam {rank} ---")
        before = tokenizer.decode(beam.tokens[:length])
        print_out(beam.text[len(before) :])
    count = len(beams[0].tokens) - length
    print_err(
        f"[prompt {length} tokens | output {count} tokens | logprob {beams[0].cum_logprob:.2f} | "
        f"{1e3 * seconds / count:.1f} ms/token | {count / seconds:.1f} tokens/s]"
    )
