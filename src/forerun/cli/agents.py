"""Knows how to point each coding agent at a server, without touching the agent's files."""

import json
import os
import tomllib
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from forerun.files import parse_json

PATIENCE_MS = 4 * 3600 * 1000  # A CPU may need hours to read a long history.
# An agent merges its settings by name, so this differs from what a person would call a provider.
PROVIDER = "forerun-launch"
KEY_VARIABLE = "FORERUN_LAUNCH_KEY"

Environment = dict[str, str]
Invocation = tuple[list[str], Environment]


class Endpoint(NamedTuple):
    """Describes a loaded model, and how to reach it. `url` has no path."""

    url: str
    key: str
    model: str
    context: int

    @property
    def output(self) -> int:
        """Returns the limit of one answer. Agents keep that much of the context free."""
        return min(self.context // 8, 32_000)


class Agent(NamedTuple):
    """Describes an agent. `invocation` turns the person's arguments into its whole command line
    and environment. With less than `least_context`, its own instructions leave no room to work.
    """

    title: str
    package: str
    least_context: int
    invocation: Callable[[Endpoint, list[str]], Invocation]


def _without_proxy(endpoint: Endpoint) -> Environment:
    """Adds the server to the hosts that bypass a proxy, under both names that programs read."""
    names = ("no_proxy", "NO_PROXY")
    hosts = [host.strip() for name in names for host in os.environ.get(name, "").split(",")]
    hosts.append(urlsplit(endpoint.url).hostname or "")
    return dict.fromkeys(
        names, "*" if "*" in hosts else ",".join(filter(None, dict.fromkeys(hosts)))
    )


_CLAUDE_PROVIDERS = "BEDROCK VERTEX FOUNDRY MANTLE GATEWAY ANTHROPIC_AWS ANTHROPIC_GOOGLE_CLOUD"
# Variables that begin so hold an account's secrets, or choose another provider or model.
_CLAUDE_ROUTING = (
    "ANTHROPIC_",
    "CLAUDE_CODE_API_KEY",
    "CLAUDE_CODE_OAUTH_",
    *(f"CLAUDE_CODE_USE_{name}" for name in _CLAUDE_PROVIDERS.split()),
)


def _claude(endpoint: Endpoint, words: list[str]) -> Invocation:
    tiers = [f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("FABLE", "OPUS", "SONNET", "HAIKU")]
    models = ["ANTHROPIC_MODEL", "ANTHROPIC_SMALL_FAST_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL", *tiers]
    waits = [
        "API_TIMEOUT_MS",
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS",
        "CLAUDE_STREAM_FIRST_BYTE_TIMEOUT_MS",
        "CLAUDE_ASYNC_AGENT_STALL_TIMEOUT_MS",
    ]
    overrides = {
        "ANTHROPIC_BASE_URL": endpoint.url,
        **dict.fromkeys(models, endpoint.model),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(endpoint.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(endpoint.output),
        **dict.fromkeys(waits, str(PATIENCE_MS)),
        "API_FORCE_IDLE_TIMEOUT": "0",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        **_without_proxy(endpoint),
    }
    kept = {name: text for name, text in os.environ.items() if not name.startswith(_CLAUDE_ROUTING)}
    # With this switch, the providers and keys in its settings files are passed over.
    access = {"CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1", "ANTHROPIC_AUTH_TOKEN": endpoint.key}
    # The `env` of those files outranks the environment, and --settings outranks those files.
    settings = json.dumps({"model": endpoint.model, "env": overrides})
    return ["--settings", settings, *words], kept | overrides | access


def _codex(endpoint: Endpoint, words: list[str]) -> Invocation:
    provider = {
        "name": "Forerun",
        "base_url": f"{endpoint.url}/v1",
        "wire_api": "responses",
        "env_key": KEY_VARIABLE,
        "stream_idle_timeout_ms": PATIENCE_MS,
    }
    models = ["model", "review_model", "memories.extract_model", "memories.consolidation_model"]
    settings = {
        "model_provider": PROVIDER,
        **{f"model_providers.{PROVIDER}.{name}": value for name, value in provider.items()},
        **dict.fromkeys(models, endpoint.model),
        "model_context_window": endpoint.context,
        # Codex sends no limit for an answer, so its history is shortened while one still fits.
        "model_auto_compact_token_limit": endpoint.context - endpoint.output,
    }
    chosen = {"model": endpoint.model, "model_provider": PROVIDER}
    if profiles := dict.fromkeys(_codex_profiles(), chosen):
        settings["profiles"] = profiles
    overrides = [word for name in settings for word in ("-c", f"{name}={_toml(settings[name])}")]
    # In older versions, a subcommand's -c discards those before it, so ours go beside the last.
    flags = takewhile(lambda word: word != "--", words)
    own = [index for index, word in enumerate(flags) if word.startswith(("-c", "--config"))]
    place = max(own, default=0)
    environment = {**os.environ, **_without_proxy(endpoint), KEY_VARIABLE: endpoint.key}
    return [*words[:place], *overrides, *words[place:]], environment


def _codex_profiles() -> list[str]:
    """Lists the profiles in Codex's own file. In older versions, the chosen one outranks -c."""
    folder = Path(os.environ.get("CODEX_HOME") or Path.home() / ".codex")
    try:
        return list(tomllib.loads((folder / "config.toml").read_text("utf-8-sig"))["profiles"])
    except (OSError, ValueError, KeyError, TypeError):  # Codex itself tells of a broken file.
        return []


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{_toml(name)}={_toml(each)}" for name, each in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)


def _opencode(endpoint: Endpoint, words: list[str]) -> Invocation:
    model = f"{PROVIDER}/{endpoint.model}"
    waits = dict.fromkeys(("timeout", "headerTimeout", "chunkTimeout"), PATIENCE_MS)
    limit = {"context": endpoint.context, "output": endpoint.output}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "Forerun",
        "options": {"baseURL": f"{endpoint.url}/v1", "apiKey": f"{{env:{KEY_VARIABLE}}}", **waits},
        "models": {endpoint.model: {"name": endpoint.model, "limit": limit}},
    }
    built_in = ("build", "plan", "general", "explore", "title", "summary", "compaction")
    settings = {
        "provider": {PROVIDER: provider},
        "enabled_providers": [PROVIDER],
        "model": model,
        "small_model": model,
        "agent": {name: {"model": model} for name in built_in},
    }
    variable = "OPENCODE_CONFIG_CONTENT"  # It outranks the person's files and the project's.
    own = parse_json(os.environ.get(variable) or "{}", variable)
    access = {variable: json.dumps(_merged(own, settings)), KEY_VARIABLE: endpoint.key}
    return words, {**os.environ, **_without_proxy(endpoint), **access}


def _merged(under: Any, over: Any) -> Any:
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return over
    return under | {name: _merged(under.get(name), value) for name, value in over.items()}


AGENTS = {
    "claude": Agent("Claude Code", "@anthropic-ai/claude-code", 64_000, _claude),
    "codex": Agent("Codex", "@openai/codex", 32_000, _codex),
    "opencode": Agent("OpenCode", "opencode-ai", 32_000, _opencode),
}
