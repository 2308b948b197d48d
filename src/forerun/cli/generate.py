"""Complete a prompt, streaming the text, or a whole file of prompts."""

import argparse
import sys
import time
from typing import Any

from forerun.cli import batch, flags
from forerun.cli.reply import Reply
from forerun.files import decode_text
from forerun.llm import LLM
from forerun.sampling.params import BeamSearchParams


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_group(parser, "profiling", flags.PROFILE_FLAGS)
    parser.add_argument("prompt", metavar="PROMPT", nargs="?", help="by default, standard input")
    parser.add_argument("--chat", action="store_true", help="send the prompt as a user's message")
    parser.add_argument("--num-beams", type=flags.positive, metavar="N", help="use beam search")
    parser.add_argument("--length-penalty", type=float, metavar="X", help="for beam search")
    batch.add_flags(parser)
    flags.add_group(parser, "chat (these imply --chat)", flags.CHAT_FLAGS)
    flags.add_group(parser, "sampling", flags.SAMPLING_FLAGS)
    flags.add_group(parser, "speculation", {**flags.SPECULATION_FLAGS, **flags.REPLY_FLAGS})


def run(args: argparse.Namespace) -> int:
    flags.sampling_params(args)
    _check_beam_flags(args)
    if args.input or args.output or args.data_parallel:
        return batch.run(args)
    text = _prompt_text(args)
    llm = flags.load_llm(args, "none" if args.num_beams else "auto")
    prompt: Any = text
    if args.chat or flags.given(args, flags.CHAT_FLAGS):
        messages = [*flags.system_messages(args), {"role": "user", "content": text}]
        rendered = llm._chat_prompt(messages, chat_template_kwargs=args.chat_template_kwargs)
        prompt = {"prompt_token_ids": rendered.tokens}
    if args.num_beams:
        _search(llm, prompt, args)
        return 0
    params = flags.sampling_params(args, llm)
    reply = Reply(params, args.show_drafts)
    reply.show(llm.stream(prompt, params))
    reply.report()
    return 0


def _prompt_text(args: argparse.Namespace) -> str:
    text: str | None = args.prompt
    if text is None:
        if not sys.stdin or sys.stdin.isatty():
            raise ValueError("give a prompt after the model, or pipe one in")
        text = decode_text(sys.stdin.buffer.read(), "standard input").removesuffix("\n")
    if not text:
        raise ValueError("the prompt is empty")
    return text


def _check_beam_flags(args: argparse.Namespace) -> None:
    if not args.num_beams:
        if args.length_penalty is not None:
            raise ValueError("--length-penalty needs --num-beams")
        return
    asked = flags.given(args, {**flags.SAMPLING_FLAGS, **flags.SPECULATION_FLAGS})
    if asked.get("spec_decode") == "none":
        del asked["spec_decode"]
    if asked.get("temperature") == 0:
        del asked["temperature"]
    if unused := asked.keys() - {"max_tokens", "ignore_eos", "n"}:
        raise ValueError(f"--{min(unused).replace('_', '-')} does not apply to beam search")


def _search(llm: LLM, prompt: Any, args: argparse.Namespace) -> None:
    _, intake, tokenizer = llm._parts
    length = len(intake.prompt(prompt).tokens)
    params = BeamSearchParams(
        args.num_beams,
        args.max_tokens or intake.max_model_len,
        bool(args.ignore_eos),
        1.0 if args.length_penalty is None else args.length_penalty,
    )
    began = time.perf_counter()
    beams = llm.beam_search(prompt, params)[0].sequences
    seconds = time.perf_counter() - began
    for rank, beam in enumerate(beams[: args.n or 1], 1):
        if rank > 1:
            print(f"\n--- beam {rank} ---")
        before = tokenizer.decode(beam.tokens[:length])
        print(beam.text[len(before) :], flush=True)
    count = len(beams[0].tokens) - length
    print(
        f"[prompt {length} tokens | output {count} tokens | logprob {beams[0].cum_logprob:.2f} | "
        f"{1e3 * seconds / count:.1f} ms/token | {count / seconds:.1f} tokens/s]",
        file=sys.stderr,
    )
