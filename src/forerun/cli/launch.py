"""Run Claude Code, Codex or OpenCode on a local model."""

import argparse
import json
import os
import re
import secrets
import shutil
import signal
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any
from urllib.parse import quote

from forerun import machine
from forerun.checkpoints.download import HubAccess
from forerun.cli import flags
from forerun.cli.agents import AGENTS, Agent, Endpoint, Invocation
from forerun.cli.private_server import PrivateServer
from forerun.cli.serve import API_KEY_VARIABLE
from forerun.config.arguments import MODEL_HELP
from forerun.config.flags import flag_of
from forerun.errors import check_int, logger

USUAL_HOST, USUAL_PORT = "127.0.0.1", 8000
PROBE_SECONDS = 5
SERVER_FLAGS: flags.Flags = {**flags.MODEL_FLAGS, **flags.SPECULATION_FLAGS}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s AGENT [--model MODEL] [flags] [-- the agent's own arguments]"
    parser.add_argument("agent", choices=AGENTS, metavar="AGENT", help=", ".join(AGENTS))
    parser.add_argument("-m", "--model", help=f"{MODEL_HELP}; without it, you choose from a list")
    parser.set_defaults(passed_on=[])
    add = parser.add_argument_group(
        "a running server, which is used if it has the model"
    ).add_argument
    add("--host", default=USUAL_HOST, help=f"its address ({USUAL_HOST})")
    add("--port", type=int, default=USUAL_PORT, metavar="N", help="0 looks for none (8000)")
    add("--api-key", metavar="KEY", help=f"or set {API_KEY_VARIABLE}")
    flags.add_group(parser, "model", flags.MODEL_FLAGS)
    flags.add_group(parser, "speculation", flags.SPECULATION_FLAGS)


def run(args: argparse.Namespace) -> int:
    check_int("--port", args.port, 0, 65535)
    agent = AGENTS[args.agent]
    if not (program := shutil.which(args.agent)):
        raise OSError(
            f"{agent.title} is not installed: there is no `{args.agent}` on PATH. "
            f"Install it with `npm install -g {agent.package}`"
        )
    if args.model == "":
        raise ValueError("--model is empty")
    if args.model is None:
        from forerun.cli.choosing import choose_model

        args.model = choose_model(HubAccess(args.download_dir))
    # What is wrong with the arguments or the environment shows before a model loads.
    _command(program, agent.invocation(Endpoint("", "", args.model, 0), args.passed_on)[0])
    with _endpoint(args) as endpoint:
        _warn_of_context(agent, endpoint)
        return _run_agent(program, agent.invocation(endpoint, args.passed_on))


@contextmanager
def _endpoint(args: argparse.Namespace) -> Iterator[Endpoint]:
    """Yields the loaded model, on a running server or else on one that lasts for the block."""
    url = f"http://[{args.host}]" if ":" in args.host else f"http://{args.host}"
    url += f":{args.port}"
    # Without a key of ours, an agent would ask for a login or send the person's own.
    key = args.api_key or os.environ.get(API_KEY_VARIABLE) or "none"
    if not (key.isascii() and key.isprintable()):
        raise ValueError("the API key must be printable ASCII")
    if args.port and _serves(url, key, args):
        logger.info("using %s on the server at %s", args.model, url)
        if unused := ", ".join(map(flag_of, flags.given(args, SERVER_FLAGS))):
            logger.warning("that server keeps its own settings; add --port 0 to apply %s", unused)
        yield _loaded(url, key, args.model)
        return
    key = secrets.token_urlsafe()
    logger.info("starting a server for %s", args.model)
    with PrivateServer() as server:
        url = server.start(["--port=0", f"--api-key={key}", *_server_words(args)])
        endpoint = _loaded(url, key, args.model)
        logger.info("the server is at %s, and its log is %s", url, server.leave_terminal())
        yield endpoint


def _serves(url: str, key: str, args: argparse.Namespace) -> bool:
    """Says whether a Forerun server with the model is there. If not, it logs what is of note."""
    try:
        status, about = _request(url, None)
        if status == 401:
            status, about = _request(url, key)
        is_ours = str(about.get("server")).startswith("Forerun")
        if is_ours:
            status, _ = _request(f"{url}/v1/models/{quote(args.model)}", key)
    except OSError:
        status, is_ours = 0, False
    if is_ours and status == 200:
        return True
    if status == 401:
        logger.warning("the server at %s wants its key, in --api-key or %s", url, API_KEY_VARIABLE)
    elif is_ours:
        logger.info("the server at %s does not have %s", url, args.model)
    elif (args.host, args.port) != (USUAL_HOST, USUAL_PORT):
        logger.warning("no Forerun server answers at %s", url)
    return False


def _loaded(url: str, key: str, model: str) -> Endpoint:
    """Waits until the model is loaded, which is when the size of its context is known."""
    status, answer = _request(f"{url}/tokenize", key, {"model": model, "prompt": ""})
    if status != 200 or not isinstance(context := answer.get("max_model_len"), int):
        error = answer.get("error", f"status {status}")
        cause = error.get("message") if isinstance(error, dict) else error
        raise OSError(f"the server at {url} cannot run {model}: {cause}")
    return Endpoint(url, key, model, context)


def _request(url: str, key: str | None, body: Any = None) -> tuple[int, dict[str, Any]]:
    """Returns the status and any JSON object. It takes no proxy, and follows no redirection."""
    import http.client

    host, _, path = url.removeprefix("http://").partition("/")
    headers = {"Accept": "application/json", "Content-Type": "application/json"}
    headers |= {"Authorization": f"Bearer {key}"} if key else {}
    try:
        connection = http.client.HTTPConnection(host, timeout=None if body else PROBE_SECONDS)
        with closing(connection):
            connection.request(
                "POST" if body else "GET", f"/{path}", body and json.dumps(body), headers
            )
            response = connection.getresponse()
            text = response.read(1 << 20)
    except (OSError, http.client.HTTPException, UnicodeError) as error:
        raise OSError(f"the server at {host} gave no answer: {error}") from None
    try:
        answer = json.loads(text)
    except ValueError:
        answer = None
    return response.status, answer if isinstance(answer, dict) else {}


def _server_words(args: argparse.Namespace) -> list[str]:
    """Spells the model's flags again. Prefixes go to disk, so that a later launch reads less."""
    given = flags.given(args, SERVER_FLAGS)
    if given.get("enable_prefix_caching", True) and given.get("tensor_parallel_size", 1) == 1:
        given.setdefault("prefix_cache_dir", machine.cache_folder() / "prefixes")
    words = []
    for name, value in given.items():
        if isinstance(value, bool):
            words.append(flag_of(name if value else f"no_{name}"))
        else:
            text = json.dumps(value) if isinstance(value, dict | list) else value
            words.append(f"{flag_of(name)}={text}")
    return [args.model, *words]


def _warn_of_context(agent: Agent, endpoint: Endpoint) -> None:
    if endpoint.context < agent.least_context:
        logger.warning(
            f"a context of {endpoint.context:,} tokens is too small for {agent.title}, which needs "
            f"about {agent.least_context:,}. Expect it to be refused, or to keep shortening its "
            "history. Raise --max-model-len if the model allows, or choose another model"
        )


def _command(program: str, words: list[str]) -> list[str]:
    """Returns the command. Windows runs npm's .cmd files in a shell, which must find no syntax."""
    if program.lower().endswith((".cmd", ".bat")):
        line = subprocess.list2cmdline(words)
        if re.search(r"\n|%\w+%", line) or re.search(r"[&|<>^]", re.sub(r'"[^"]*"', "", line)):
            raise ValueError(
                f"{program} runs in cmd.exe, which would act on a line break, a %NAME% or one of "
                "& | < > ^ in these arguments. Give such a prompt on standard input"
            )
    return [program, *words]


def _run_agent(program: str, invocation: Invocation) -> int:
    """Runs the agent on this terminal, and returns its status as a shell would."""
    words, environment = invocation
    with subprocess.Popen(_command(program, words), env=environment) as agent, ExitStack() as stack:
        # The terminal itself sends the agent Ctrl-C, and the agent decides what that means.
        handlers: dict[int, Any] = {
            signal.SIGINT: signal.SIG_IGN,
            signal.SIGTERM: lambda *_: agent.terminate(),
        }
        for number, handler in handlers.items():
            stack.callback(signal.signal, number, signal.signal(number, handler))
        status = agent.wait()
    return status if status >= 0 else 128 - status
