"""What the commands read from pipes and terminals, and what they write to them."""

import os
import pty
import select
import subprocess
import sys

import pytest

from forerun import CompletionOutput, RequestOutput, SamplingParams
from forerun.chat.parser import AnswerParser
from forerun.chat.turn import Turn
from forerun.cli import generate
from forerun.cli.main import main
from forerun.cli.reply import ChatReply
from forerun.models.answers import HERMES

GREEDY = ("--temperature", "0", "--max-tokens", "6")
NOTICE = "standard input is not read"


def test_piped_text_beside_a_prompt(forerun, llama, caplog):
    joined = forerun("generate", llama, "Sum up\n\nthe otter", *GREEDY)
    both = forerun("generate", llama, "Sum up", "--stdin", *GREEDY, stdin="the otter\n")
    assert both.out == joined.out and NOTICE not in caplog.text
    alone = forerun("generate", llama, "Sum up", *GREEDY, stdin="the otter\n")
    assert alone.out != joined.out and NOTICE in caplog.text
    assert sys.stdin.read() == "the otter\n"  # A shell's loop still has its list.


def test_an_idle_pipe_is_not_waited_for(llama, monkeypatch):
    reading, writing = os.pipe()
    with open(reading) as source, open(writing, "w"):
        monkeypatch.setattr("sys.stdin", source)
        assert main(["generate", str(llama), "a", *GREEDY]) == 0


@pytest.mark.parametrize("words", [[], ["--show-drafts"]])
def test_a_reply_is_escaped_only_on_a_terminal(forerun, llama, llm, monkeypatch, words):
    (escape,) = llm.get_tokenizer().encode("\x1b", add_special_tokens=False)
    words = ["generate", llama, "a", *GREEDY, "--allowed-token-ids", escape, *words]

    def uncoloured(text):
        return text.replace("\x1b[32m", "").replace("\x1b[0m", "")

    assert uncoloured(forerun(*words).out) == "\x1b" * 6 + "\n"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert uncoloured(forerun(*words).out) == "\\x1b" * 6 + "\n"


@pytest.mark.parametrize("words", [["./\x1b[2J", "a"], ["M", "a", "\x1b[2J"]])
def test_an_error_is_escaped_on_a_terminal(forerun, monkeypatch, words):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    run = forerun("generate", *words)
    assert run.status and "\\x1b[2J" in run.err and "\x1b" not in run.err


def test_the_message_when_memory_runs_out(forerun, monkeypatch):
    monkeypatch.setattr(generate, "run", lambda args: bytearray(1 << 60))
    run = forerun("generate", "M", "a")
    assert run.status == 1 and "memory ran out" in run.err and "--max-model-len" in run.err


def read_until(terminal, mark):
    seen = b""
    while mark not in seen:
        assert select.select([terminal], [], [], 60)[0], seen
        seen += terminal.read(4096)
    return seen


def test_pasted_lines_are_one_turn_and_are_remembered(llama, llm, empty_cache):
    ours, theirs = pty.openpty()
    chat = subprocess.Popen(
        [sys.executable, "-m", "forerun", "chat", llama, *GREEDY],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"},
    )
    os.close(theirs)
    with chat, open(ours, "r+b", buffering=0) as terminal:  # Closing it ends the chat.
        assert b"\x1b[?2004h" in read_until(terminal, b">>>")
        terminal.write(b"\x1b[200~otter\rheron\x1b[201~\x1b\rweir\r")
        shown = read_until(terminal, b"tokens/s")
    prompt = llm.chat([{"role": "user", "content": "otter\nheron\nweir"}])[0].prompt_token_ids
    assert f"[prompt {len(prompt)} tokens".encode() in shown
    history = empty_cache / "chat-history"
    assert "weir" in history.read_text() and history.stat().st_mode & 0o077 == 0


def test_a_chats_reasoning_is_dim_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    reply = ChatReply(SamplingParams(), False, turn := Turn(AnswerParser(HERMES, {}), True, True))
    output = CompletionOutput(0, "<think>Hm.</think>\nNoon.", [], None, None, "stop", None)
    output._raw_text = output.text
    reply.show(each for each in [RequestOutput("0", "", [], None, [output], True, 0, None)])
    assert capsys.readouterr().out == "\x1b[2mHm.\x1b[0m\n\nNoon.\n"
    assert turn.message("") == {"role": "assistant", "content": "Noon.", "reasoning": "Hm."}
