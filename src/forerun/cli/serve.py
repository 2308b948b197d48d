"""Serve a model over HTTP, as OpenAI's and Anthropic's APIs."""

import argparse
import os

from forerun.cli import flags
from forerun.errors import check_int, import_extra
from forerun.files import parse_json
from forerun.prompts import LoRARequest

API_KEY_VARIABLE = "FORERUN_API_KEY"
LOG_LEVELS = ("critical", "error", "warning", "info", "debug", "trace")


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.add_model(parser)
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (127.0.0.1)")
    add("--port", type=int, default=8000, metavar="N", help="0 takes any free one (8000)")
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
    check_int("--port", args.port, 0, 65535)
    keys = args.api_key or [os.environ[name] for name in [API_KEY_VARIABLE] if name in os.environ]
    if not all(keys):
        raise ValueError("an API key is empty, which would let anyone in")
    for module in ("fastapi", "uvicorn", "prometheus_client", "llguidance"):
        import_extra(module, "serve")
    from forerun.server import running
    from forerun.server.app import Options

    origins = args.allowed_origins or []
    if origins and origins[0].startswith("["):  # as vLLM takes them
        origins = parse_json(" ".join(origins), "--allowed-origins")
    origins = [str(origin).rstrip("/") for origin in origins]
    logs = args.uvicorn_log_level, not args.disable_uvicorn_access_log
    names, hosts = args.served_model_name or [args.model], [args.host, *(args.allowed_hosts or ())]
    logs_requests = args.enable_log_requests and not args.disable_log_requests
    options = Options(names, keys, origins, args.max_queue, *logs, hosts, {}, logs_requests)
    requests = _lora_requests(args.lora_modules or [], names)
    args.enable_lora = True if requests else args.enable_lora
    with running.bound_socket(args.host, args.port) as listener:  # A taken port shows at once.
        engine = flags.load_engine(args, "auto", seed=args.seed, capability=None)
        adapters = {each.lora_name: engine.inputs.adapters.read(each) for each in requests}
        truncation = args.truncate_prompt_tokens
        if truncation is not None and not engine.model.pooling:
            raise ValueError("--truncate-prompt-tokens is for a model that embeds or scores")
        if truncation not in (None, -1):
            label = "unless it is -1, --truncate-prompt-tokens"
            check_int(label, truncation, 1, engine.max_model_len)
        running.serve(engine, listener, options._replace(adapters=adapters, truncation=truncation))
    return 0


def _lora_requests(modules: list[str], taken: list[str]) -> list[LoRARequest]:
    """Reads each NAME=PATH, or vLLM's JSON object that has a name and a path."""
    requests: list[LoRARequest] = []
    for text in modules:
        name, _, path = text.partition("=")
        if text.startswith("{"):
            given = parse_json(text, "--lora-modules")
            name, path = (str(given.get(key) or "") for key in ("name", "path"))
        if not name or not path:
            raise ValueError(f"--lora-modules takes NAME=PATH, got {text!r:.80}")
        if name in (*taken, *(each.lora_name for each in requests)):
            raise ValueError(f"--lora-modules has the name {name!r:.80}, which is taken")
        requests.append(LoRARequest(name, len(requests) + 1, path))
    return requests
