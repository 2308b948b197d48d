"""Turns the flags of `forerun serve` into the server's settings."""

import argparse
import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from forerun.checkpoints.download import HubAccess
from forerun.checkpoints.locate import locate
from forerun.checkpoints.stores import catalog
from forerun.checkpoints.stores.catalog import Listed
from forerun.checkpoints.stores.ollama import modelfile_of
from forerun.cli import flags
from forerun.config.arguments import EngineArgs, checked
from forerun.files import parse_json
from forerun.parallel.launcher import launched
from forerun.prompts import LoRARequest
from forerun.server.ollama.request import duration
from forerun.server.options import Options
from forerun.server.router.many_models import Routing
from forerun.server.running import OLLAMA_PORT

# Ollama lets in the pages of this machine, and desktop apps.
OLLAMA_ORIGINS = [
    *(f"{scheme}://*" for scheme in ("app", "file", "tauri", "vscode-webview", "vscode-file")),
    *(
        f"{scheme}://{host}{port}"
        for scheme in ("http", "https")
        for host in ("localhost", "127.0.0.1", "tauri.localhost")
        for port in ("", ":*")
    ),
]
FOR_ONE_MODEL = ("tokenizer", "chat_template", "mmproj", "draft_model", "hf_overrides", "revision")
FOR_NO_ROUTER = ("served_model_name", "lora_modules")


def take_ollamas(args: argparse.Namespace) -> None:
    """Sets the flags that were not given from Ollama's variables and defaults."""

    def variable(name: str) -> str:
        return os.environ.get(f"OLLAMA_{name}", "").strip().strip("\"'")

    given = variable("HOST")
    given = f"[{given}]" if given.count(":") > 1 and not {"[", "/"} & set(given) else given
    try:
        address = urlsplit(given if "://" in given else f"//{given}")
        port = OLLAMA_PORT if address.port is None else address.port
        most = int(variable("MAX_LOADED_MODELS") or 0)
    except ValueError as error:
        raise ValueError(f"OLLAMA_HOST or OLLAMA_MAX_LOADED_MODELS is not valid: {error}") from None
    args.host, args.port = args.host or address.hostname, port if args.port is None else args.port
    origins = [each.strip() for each in variable("ORIGINS").split(",") if each.strip()]
    args.allowed_origins = args.allowed_origins or [*origins, *OLLAMA_ORIGINS]
    if len(args.models) != 1:
        args.keep_alive = args.keep_alive or variable("KEEP_ALIVE")
        args.max_models = args.max_models or max(most, 0)


def options_of(args: argparse.Namespace, usual_key: str | None) -> Options:
    keys = args.api_key or ([] if usual_key is None else [usual_key])
    if not all(keys):
        raise ValueError("an API key is empty, which would let anyone in")
    origins = args.allowed_origins or []
    if origins and origins[0].startswith("["):  # as vLLM takes them
        origins = parse_json(" ".join(origins), "--allowed-origins")
    names = args.served_model_name or args.models
    return Options(
        names,
        keys,
        [str(origin).rstrip("/") for origin in origins],
        args.max_queue,
        args.uvicorn_log_level,
        not args.disable_uvicorn_access_log,
        [args.host, *(args.allowed_hosts or ())],
        _lora_requests(args.lora_modules or [], names),
        args.enable_log_requests and not args.disable_log_requests,
        args.truncate_prompt_tokens,
    )


def routing_of(args: argparse.Namespace) -> Routing:
    """Returns the settings of a server of many models, and downloads those that are named."""
    is_one = len(args.models) == 1 and not args.models_dir
    for name in FOR_NO_ROUTER if is_one else (*FOR_NO_ROUTER, *FOR_ONE_MODEL):
        if getattr(args, name):
            raise ValueError(f"--{name.replace('_', '-')} is for one model that is served alone")
    if launched()[0] > 1:
        raise ValueError("ranks that a launcher has started serve one model alone")
    if args.allow_pull and (args.models or args.models_dir):
        raise ValueError("--allow-pull is for a server of all models; name none, and no folder")
    if args.models_dir and not args.models_dir.is_dir():
        raise ValueError(f"--models-dir {args.models_dir} is no folder")
    keep_alive = duration(args.keep_alive or "5m")
    args.model, speculation = "", flags.speculative_config(args, "auto")
    given = flags.model_arguments(args)
    engine_args = EngineArgs(**given, seed=args.seed, speculative_config=speculation)
    access = HubAccess.of(checked(engine_args))
    models = partial(catalog.on_this_machine, access)
    if args.models or args.models_dir:
        weights = not engine_args.is_dummy
        paths = {n: locate(n, args.revision, weights=weights, access=access) for n in args.models}
        models = partial(_chosen_models, paths, args.models_dir)
    return Routing(
        models, engine_args, keep_alive, args.max_models, args.allow_pull, bool(args.models)
    )


def _chosen_models(paths: dict[str, Path], folder: Path | None) -> list[Listed]:
    """Lists the named models, as they are now, and those in a folder."""
    found, of_ollama = [], list(catalog.in_ollama()) if paths else []
    for name, path in paths.items():
        with suppress(OSError, ValueError):
            own = catalog.find(name, of_ollama) if modelfile_of(name) else None
            found.append(own._replace(name=name) if own else Listed.at(name, "", path))
    with suppress(OSError):
        found += catalog.in_folder(folder.absolute()) if folder else []
    return found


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
