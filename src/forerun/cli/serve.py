"""Serve models over HTTP, as OpenAI's, Anthropic's and Ollama's APIs, with a chat page."""

import argparse
import os
from functools import partial

from forerun.cli import flags
from forerun.config.checks import FIT
from forerun.errors import check_int

API_KEY_VARIABLE = "FORERUN_API_KEY"
LOG_LEVELS = ("critical", "error", "warning", "info", "debug", "trace")


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser, optional=True)
    others = "further models; without any, it serves all that `forerun list` shows"
    parser.add_argument("others", metavar="MODEL", nargs="*", help=others)
    add = parser.add_argument_group("several models").add_argument
    add("--models-dir", type=flags.path, metavar="DIR", help="serve the models in this folder")
    add("--keep-alive", metavar="TIME", help="unload an idle model after this; -1 for never (5m)")
    add("--max-models", type=flags.positive, metavar="N", help="the most to have loaded at once")
    add("--allow-pull", action="store_true", help="let requests download and remove models")
    add = parser.add_argument_group("server").add_argument
    add("--ollama", action="store_true", help="take Ollama's port, and its OLLAMA_ settings")
    add("--host", help="the address to listen on (127.0.0.1)")
    add("--port", type=int, metavar="N", help="0 takes any free one (8000)")
    add("--served-model-name", nargs="+", metavar="NAME", help="by default, MODEL as it is typed")
    served = "adapters to serve too"
    add("--lora-modules", nargs="+", action="extend", metavar="NAME=PATH", help=served)
    add("--api-key", action="append", metavar="KEY", help=f"or set {API_KEY_VARIABLE}")
    add("--allowed-origins", nargs="+", metavar="URL", help="whose web pages may call it, or *")
    add("--allowed-hosts", nargs="+", metavar="NAME", help="a proxy's names for it, or *")
    add("--max-queue", type=flags.positive, default=1024, metavar="N", help="of sequences (1024)")
    add("--seed", type=int, metavar="N", help="for requests that have none")
    cut = "cut each text to embed or score to N tokens, or with -1 to what fits"
    add("--truncate-prompt-tokens", type=int, metavar="N", help=cut)
    switch, logged = argparse.BooleanOptionalAction, "log each request's counts and times"
    add("--enable-log-requests", action=switch, default=True, help=f"{logged} (on by default)")
    add("--disable-log-requests", action=argparse.BooleanOptionalAction, help=argparse.SUPPRESS)
    add("--uvicorn-log-level", choices=LOG_LEVELS, default="warning", help="info lists clients too")
    add("--disable-uvicorn-access-log", action=switch, help=argparse.SUPPRESS)
    add("--enable-auto-tool-choice", action="store_true", help=argparse.SUPPRESS)
    for name in ("--tool-call-parser", "--reasoning-parser"):  # vLLM's; ours are always on
        add(name, help=argparse.SUPPRESS)
    flags.add_group(parser, "speculation", flags.SPECULATION_FLAGS)


def run(args: argparse.Namespace) -> int:
    from forerun.cli import serve_settings  # These are slow to import.
    from forerun.server import running
    from forerun.server.app import create_app
    from forerun.server.router.dispatch import create_router

    args.models = [] if args.model is None else [args.model, *args.others]
    if args.ollama:
        serve_settings.take_ollamas(args)
    args.host = args.host or "127.0.0.1"
    port = check_int("--port", 8000 if args.port is None else args.port, 0, 65535)
    args.quantization = args.quantization or FIT
    routes = args.models_dir or args.keep_alive or args.max_models or args.allow_pull
    is_alone = len(args.models) == 1 and not routes
    options = serve_settings.options_of(args, os.environ.get(API_KEY_VARIABLE))
    with running.bound_socket(args.host, port) as listener:  # A taken port shows at once.
        if is_alone:
            args.enable_lora = bool(options.adapters) or args.enable_lora
            engine = flags.load_engine(args, "auto", seed=args.seed, capability=None)
            running.serve(partial(create_app, engine), listener, options)
        else:
            running.serve(
                partial(create_router, serve_settings.routing_of(args)), listener, options
            )
    return 0
