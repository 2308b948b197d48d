"""Talk with a model. Ctrl-C stops a reply; /clear starts over; /exit or Ctrl-D leaves."""

import argparse
import sys

from forerun.cli import flags
from forerun.cli.reply import Reply
from forerun.cli.terminal import print_err
from forerun.llm import LLM, engine_of
from forerun.sampling.params import SamplingParams


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_group(parser, "profiling", flags.PROFILE_FLAGS)
    flags.add_group(parser, "chat", flags.CHAT_FLAGS)
    flags.add_group(parser, "sampling", flags.SAMPLING_FLAGS)
    flags.add_group(parser, "speculation", {**flags.SPECULATION_FLAGS, **flags.REPLY_FLAGS})


class Conversation:
    """Holds a chat's turns. Each sends them all; the prefix cache makes the old part free."""

    def __init__(self, llm: LLM, params: SamplingParams, args: argparse.Namespace) -> None:
        self._llm, self._params, self._show_drafts = llm, params, args.show_drafts
        self._system, self._variables = flags.system_messages(args), args.chat_template_kwargs
        self.turns: list[dict[str, str]] = []  # user and assistant in turn

    def tokens(self, turns: list[dict[str, str]]) -> list[int]:
        messages = self._system + turns
        tokenizer = self._llm.get_tokenizer()
        options = {"add_generation_prompt": True, **(self._variables or {})}
        return tokenizer.encode_chat(tokenizer.render_chat(messages, **options))

    def answer(self, message: str) -> None:
        turns = self._fitted([*self.turns, {"role": "user", "content": message}])
        stream = self._llm.stream({"prompt_token_ids": self.tokens(turns)}, self._params)
        if dropped := (len(self.turns) + 1 - len(turns)) // 2:
            print(f"[the context is full: dropped the oldest {dropped} turn(s)]", file=sys.stderr)
        reply = Reply(self._params, self._show_drafts)
        try:
            reply.show(stream)
            reply.report()
        except KeyboardInterrupt:
            print("\n[stopped]", file=sys.stderr)
        self.turns = [*turns, {"role": "assistant", "content": reply.text}]

    def _fitted(self, turns: list[dict[str, str]]) -> list[dict[str, str]]:
        context = engine_of(self._llm).max_model_len
        limit = context - min(self._params.max_tokens or context // 4, context // 2)
        if len(self.tokens(turns)) > limit:
            # Dropping a turn makes all later ones miss the cache, so drop enough for a while.
            while len(turns) > 1 and len(self.tokens(turns)) > limit * 3 // 4:
                turns = turns[2:]
        return turns


def _enable_line_editing() -> None:
    """Gives input() editing and history, and makes pasted lines one message."""
    try:
        import readline
    except ImportError:
        return
    if "libedit" not in (readline.__doc__ or ""):  # Only GNU's library has the setting.
        readline.parse_and_bind("set enable-bracketed-paste on")  # Python switches it off.


def run(args: argparse.Namespace) -> int:
    if flags.sampling_params(args).n != 1 or args.detokenize is False:
        raise ValueError("a chat has one reply, as text: leave out -n and --no-detokenize")
    if not sys.stdin:
        raise ValueError("a chat needs standard input, which is closed")
    llm = flags.load_llm(args, "auto")
    conversation = Conversation(llm, flags.sampling_params(args, llm), args)
    conversation.tokens([{"role": "user", "content": "Hello"}])  # A bad template fails now.
    interactive = sys.stdin.isatty()
    if interactive:
        _enable_line_editing()
        print(__doc__, file=sys.stderr)
    while True:
        try:
            message = input(">>> " if interactive else "").strip()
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
