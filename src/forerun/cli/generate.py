"""Complete a prompt, streaming the text, or a whole file of prompts."""

import argparse
import os
import select
import stat
import sys
from contextlib import suppress
from typing import TextIO

from forerun.chat.conversation import Conversation
from forerun.cli import batch, beams, flags
from forerun.cli.reply import Reply
from forerun.engine import BlockingClient
from forerun.errors import logger
from forerun.files import decode_text
from forerun.parallel.launcher import launched


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_group(parser, "profiling", flags.PROFILE_FLAGS)
    parser.add_argument("prompt", metavar="PROMPT", nargs="?", help="by default, standard input")
    parser.add_argument("--chat", action="store_true", help="send the prompt as a user's message")
    parser.add_argument("--stdin", action="store_true", help="put standard input after PROMPT")
    beams.add_flags(parser)
    batch.add_flags(parser)
    flags.add_group(parser, "chat (these imply --chat)", {**flags.CHAT_FLAGS, **flags.IMAGE_FLAGS})
    flags.add_group(parser, "sampling", flags.SAMPLING_FLAGS)
    flags.add_group(parser, "speculation", {**flags.SPECULATION_FLAGS, **flags.REPLY_FLAGS})


def run(args: argparse.Namespace) -> int:
    flags.sampling_params(args)
    beams.settle_flags(args)
    if args.input or args.output or args.data_parallel:
        if args.stdin or args.image:
            raise ValueError("a batch job reads --input, and does not take --stdin or --image")
        return batch.run(args)
    text, images = _prompt_text(args), flags.image_parts(args)
    engine = flags.load_engine(args, "none" if args.num_beams else "auto")
    if args.prompt is not None and not args.stdin and _may_have_piped_text():
        logger.warning("standard input is not read beside a PROMPT; add --stdin to use both")
    prompt: str | Conversation = text
    if args.chat or images or flags.given(args, flags.CHAT_FLAGS):
        prompt = flags.conversation(args, [flags.user_message(text, images)])
    if args.num_beams:
        beams.search(engine, prompt, args)
        return 0
    params = flags.sampling_params(args, engine)
    if params.n > 1 and params.max_tokens is None:  # In llama.cpp, -n is the length.
        logger.info("-n asks for %d samples; --max-tokens limits their length", params.n)
    reply = Reply(params, args.show_drafts)
    request = engine.request(prompt, engine.inputs.check(params), is_streamed=True)
    reply.show(BlockingClient(engine).pieces(request))
    reply.report()
    return 0


def _prompt_text(args: argparse.Namespace) -> str:
    """Returns PROMPT, standard input, or both with an empty line between them.

    Beside a PROMPT, standard input is read only on request. It may be an idle pipe that never
    ends, or the rest of the list that a shell's loop is reading.
    """
    parts = [args.prompt]
    if args.prompt is None or args.stdin:
        if not sys.stdin or sys.stdin.isatty():
            if args.stdin:
                raise ValueError("--stdin needs text that is piped in")
            raise ValueError("give a prompt after the model, or pipe one in")
        parts.append(decode_text(sys.stdin.buffer.read(), "standard input").removesuffix("\n"))
    if not any(parts):
        raise ValueError("the prompt is empty")
    return "\n\n".join(filter(None, parts))


def _is_file(stream: TextIO) -> bool:
    """Tells a file from a pipe, which on Windows claims to be seekable too."""
    with suppress(OSError):
        if stat.S_ISFIFO(os.fstat(stream.fileno()).st_mode):
            return False
    return stream.seekable()


def _may_have_piped_text() -> bool:
    """Tells whether standard input may hold text, without reading it or waiting for it."""
    if not sys.stdin or sys.stdin.isatty():
        return False
    if _is_file(sys.stdin):
        position, end = sys.stdin.tell(), sys.stdin.seek(0, os.SEEK_END)
        sys.stdin.seek(position)
        return position < end
    # Any pipe may yet bring text, but a launcher gives its first rank one in every case.
    return launched()[0] == 1 or bool(select.select([sys.stdin], [], [], 0)[0])
