"""Talk with a model."""

import argparse
import sys
from collections.abc import Callable
from typing import Any

from forerun.chat.answering import AnswerPlan, Demands
from forerun.chat.prompting import Rendered
from forerun.cli import flags
from forerun.cli.reply import ChatReply
from forerun.cli.terminal import print_err
from forerun.llm import LLM, engine_of, pieces_of
from forerun.sampling.params import SamplingParams

KEYS = "Alt-Enter adds a line; Ctrl-C stops a reply; /clear starts over; /exit or Ctrl-D leaves."


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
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


class Conversation:
    """Holds a chat's turns. Each sends them all; the prefix cache makes the old part free."""

    def __init__(self, llm: LLM, params: SamplingParams, args: argparse.Namespace) -> None:
        self._llm, self._params, self._show_drafts = llm, params, args.show_drafts
        self._system, self._variables = flags.system_messages(args), args.chat_template_kwargs
        self.turns: list[dict[str, Any]] = []  # user and assistant in turn
        self.images: list[dict[str, Any]] = []  # that go with the next message

    def tokens(self, turns: list[dict[str, Any]]) -> list[int]:
        return engine_of(self._llm).inputs.rendered_tokens(self._rendered(turns))

    def answer(self, message: str) -> None:
        turns = self._fitted([*self.turns, flags.user_message(message, self.images)])
        engine = engine_of(self._llm)
        prompt = engine.inputs.rendered_prompt(self._rendered(turns))
        demands = Demands(structure=self._params.structured_outputs)
        plan = AnswerPlan(engine.tokenizer, engine.inputs.chat.style(), demands, prompt.text or "")
        request = engine.inputs.request(prompt, self._params, rules=plan.rules(), is_streamed=True)
        if dropped := (len(self.turns) + 1 - len(turns)) // 2:
            print(f"[the context is full: dropped the oldest {dropped} turn(s)]", file=sys.stderr)
        reply = ChatReply(self._params, self._show_drafts, plan.parser(request.may_reason))
        try:
            reply.show(pieces_of(self._llm, request))
            reply.report()
        except KeyboardInterrupt:
            print("\n[stopped]", file=sys.stderr)
        self.turns, self.images = [*turns, reply.message()], []

    def _rendered(self, turns: list[dict[str, Any]]) -> Rendered:
        return engine_of(self._llm).inputs.chat.render(
            self._system + turns, **self._variables or {}
        )

    def _fitted(self, turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
        context = engine_of(self._llm).max_model_len
        limit = context - min(self._params.max_tokens or context // 4, context // 2)
        if len(self.tokens(turns)) > limit:
            # Dropping a turn makes all later ones miss the cache, so drop enough for a while.
            while len(turns) > 1 and len(self.tokens(turns)) > limit * 3 // 4:
                turns = turns[2:]
        return turns


def run(args: argparse.Namespace) -> int:
    if flags.sampling_params(args).n != 1 or args.detokenize is False:
        raise ValueError("a chat has one reply, as text: leave out -n and --no-detokenize")
    if not sys.stdin:
        raise ValueError("a chat needs standard input, which is closed")
    images = flags.image_parts(args)
    llm = flags.load_llm(args, "auto")
    conversation = Conversation(llm, flags.sampling_params(args, llm), args)
    conversation.images = images
    conversation.tokens([flags.user_message("Hello", images)])  # A bad template fails now.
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
        if message in ("/exit", "/quit"):
            return 0
        if message == "/clear":
            conversation.turns.clear()
        elif message:
            try:
                conversation.answer(message)
            except ValueError as error:
                if not interactive:
                    raise
                print_err(f"forerun: error: {error}")
