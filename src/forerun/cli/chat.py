"""Talk with a model."""

import argparse
import sys
from collections.abc import Callable
from typing import Any

from forerun.checkpoints.download import HubAccess
from forerun.cli import flags
from forerun.cli.choosing import choose_model
from forerun.cli.reply import ChatReply
from forerun.cli.terminal import print_err
from forerun.config.checks import FIT
from forerun.engine import BlockingClient, Engine

KEYS = "Alt-Enter adds a line; Ctrl-C stops a reply; /clear starts over; /exit or Ctrl-D leaves."


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser, optional=True)
    parser.add_argument("prompt", nargs="*", metavar="PROMPT", help="answer this, and leave")
    parser.add_argument(
        "--history",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="keep what you type for the Up key of later chats (on by default)",
    )
    flags.add_group(parser, "profiling", flags.PROFILE_FLAGS)
    flags.add_group(parser, "chat", {**flags.CHAT_FLAGS, **flags.IMAGE_FLAGS})
    flags.add_group(parser, "sampling", flags.SAMPLING_FLAGS)
    flags.add_group(parser, "speculation", {**flags.SPECULATION_FLAGS, **flags.REPLY_FLAGS})


class Chat:
    """Holds a chat's messages. Each turn sends all, and the prefix cache has the old ones."""

    def __init__(self, engine: Engine, args: argparse.Namespace) -> None:
        self._engine, self._client, self._args = engine, BlockingClient(engine), args
        self._checked = engine.inputs.check(flags.sampling_params(args, engine))
        self.messages: list[dict[str, Any]] = []  # the user's and the assistant's in turn
        self.images: list[dict[str, Any]] = []  # that go with the next message

    def length(self, messages: list[dict[str, Any]]) -> int:
        inputs = self._engine.chat_inputs
        return len(inputs.tokens(inputs.rendered(flags.conversation(self._args, messages))))

    def answer(self, text: str) -> None:
        messages = self._fitted([*self.messages, flags.user_message(text, self.images)])
        conversation = flags.conversation(self._args, messages)
        request = self._engine.request(conversation, self._checked, is_streamed=True)
        if dropped := (len(self.messages) + 1 - len(messages)) // 2:
            print(f"[the context is full: dropped the oldest {dropped} turn(s)]", file=sys.stderr)
        reply = ChatReply(request.params, self._args.show_drafts, turn := request.new_turn())
        try:
            reply.show(self._client.pieces(request))
            reply.report()
        except KeyboardInterrupt:
            print("\n[stopped]", file=sys.stderr)
        self.messages, self.images = [*messages, turn.message("")], []

    def _fitted(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        context = self._engine.max_model_len
        limit = context - min(self._checked.params.max_tokens or context // 4, context // 2)
        if self.length(messages) > limit:
            # Dropping a turn makes all later ones miss the cache, so drop enough for a while.
            while len(messages) > 1 and self.length(messages) > limit * 3 // 4:
                messages = messages[2:]
        return messages


def run(args: argparse.Namespace) -> int:
    if flags.sampling_params(args).n != 1 or args.detokenize is False:
        raise ValueError("a chat has one reply, as text: leave out -n and --no-detokenize")
    if not sys.stdin:
        raise ValueError("a chat needs standard input, which is closed")
    images = flags.image_parts(args)
    args.model = choose_model(HubAccess(args.download_dir)) if args.model is None else args.model
    args.quantization = args.quantization or FIT
    chat = Chat(flags.load_engine(args, "auto"), args)
    chat.images = images
    chat.length([flags.user_message("Hello", images)])  # A bad template fails now.
    if args.prompt:  # As in Ollama, what is piped in goes before it.
        piped = "" if sys.stdin.isatty() else sys.stdin.read()
        chat.answer(f"{piped.rstrip()}\n\n{' '.join(args.prompt)}".lstrip("\n"))
        return 0
    interactive = sys.stdin.isatty()
    read: Callable[[], str] = input
    if interactive:
        from forerun.cli.line_editor import message_reader  # It is slow to import.

        read = message_reader(args.history)
        print(KEYS, file=sys.stderr)
    while True:
        try:
            message = read().strip()
        except EOFError:
            return 0
        except KeyboardInterrupt:
            if not interactive:
                raise
            print("\n[/exit or Ctrl-D leaves]", file=sys.stderr)
            continue
        if message in ("/exit", "/quit", "/bye"):
            return 0
        if message == "/clear":
            chat.messages.clear()
        elif message:
            try:
                chat.answer(message)
            except ValueError as error:
                if not interactive:
                    raise
                print_err(f"forerun: error: {error}")
