"""Reads Ollama's store, and never writes to it.

A model there is a manifest, at manifests/HOST/OWNER/NAME/TAG, which lists blobs by their hashes.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forerun.errors import ModelError
from forerun.files import parse_json, read_json_object

HOST, OWNER, TAG = "registry.ollama.ai", "library", "latest"  # A name may leave these out.
SERVICE_STORES = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models")
DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
LAYER = "application/vnd.ollama.image."
READ_LAYERS = ("model", "projector", "template", "prompt", "system", "params", "messages")
HARMLESS_LAYERS = ("license", "draft", "embed")  # Ollama itself ignores the last.
# Ollama samples so where neither a model nor a request says otherwise.
DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repeat_last_n": 64}
SAMPLING_FIELDS = {
    **{name: name for name in (*DEFAULTS, "min_p", "seed", "stop")},
    **{name: name for name in ("presence_penalty", "frequency_penalty")},
    "repeat_penalty": "repetition_penalty",
    "num_predict": "max_tokens",
}


@dataclass(frozen=True)
class Modelfile:
    """A Modelfile is what Ollama keeps beside a model's weights."""

    name: str
    weights: Path
    projector: Path | None
    template: str  # in Go's language
    has_renderer: bool  # Ollama then writes prompts with code of its own.
    system: str
    messages: list[dict[str, Any]]  # that begin each chat
    parameters: dict[str, Any]
    license: str

    @property
    def stops(self) -> list[str]:
        given = self.parameters.get("stop") or []
        return [str(each) for each in (given if isinstance(given, list) else [given]) if each]

    def sampling(self) -> dict[str, Any]:
        """Returns the fields of SamplingParams. Ollama's other parameters are about memory and
        speed, or are of samplers that it has dropped.
        """
        if self.parameters.get("typical_p") not in (None, 1):
            raise ModelError(
                f"{self.name} sets typical_p, which is not supported. To run it without its "
                "parameters, set generation_config to vllm."
            )
        given = DEFAULTS | self.parameters | {"stop": self.stops or None}
        if isinstance(limit := given.get("num_predict"), int | float) and limit <= 0:
            del given["num_predict"]
        return {
            field: given[key]
            for key, field in SAMPLING_FIELDS.items()
            if given.get(key) is not None
        }

    def opened(self, messages: list[Any], is_new: bool) -> list[Any]:
        """Returns a chat with the system message before it, unless it has its own. A new one gets
        the stored messages too.
        """
        stored = self.messages if is_new else []
        match messages:
            case [{"role": "system" | "developer"} as own, *rest]:
                return [own, *stored, *rest]
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, *stored, *messages]


class Manifest:
    """A Manifest lists the blobs of one model."""

    def __init__(self, path: Path) -> None:
        self.path, self.name = path, _name_of(path)
        content = read_json_object(path)
        self.layers: dict[str, list[Path]] = {}
        try:
            for layer in content["layers"] or ():
                kind = layer["mediaType"].removeprefix(LAYER)
                self.layers.setdefault(kind, []).append(self._blob(layer["digest"]))
            config = (content.get("config") or {}).get("digest")
            self._config = self._blob(config) if config else None
        except (KeyError, TypeError, AttributeError):
            raise ModelError(f"{path} is not a manifest of Ollama's") from None

    def modelfile(self) -> Modelfile:
        if unread := sorted(self.layers.keys() - {*READ_LAYERS, *HARMLESS_LAYERS}):
            raise ModelError(f"Ollama's {self.name} has a layer {unread[0]!r:.60}, not supported")
        if len(self.layers.get("model", ())) != 1:
            raise ModelError(f"Ollama's {self.name} is no single GGUF file on this machine")
        needed = (blob for kind in READ_LAYERS for blob in self.layers.get(kind, ()))
        if missing := [blob for blob in needed if not blob.is_file()]:
            raise ModelError(f"Ollama's {self.name} lacks {missing[0]}; pull it again")
        config = {} if self._config is None else read_json_object(self._config, optional=True)
        return Modelfile(
            self.name,
            self.layers["model"][0],
            self.layers.get("projector", [None])[0],
            self._text("template") or self._text("prompt"),
            bool(config.get("renderer")),
            self._text("system"),
            self._json("messages", list),
            self._json("params", dict),
            self._text("license") if all(map(Path.is_file, self.layers.get("license", ()))) else "",
        )

    def _blob(self, digest: str) -> Path:
        if not (found := DIGEST.fullmatch(digest)):
            raise ModelError(f"{self.path} names a blob {digest!r:.80}, which is no hash")
        return self.path.parents[4] / "blobs" / f"sha256-{found[1]}"

    def _text(self, kind: str) -> str:
        """Returns a layer with its line ends as they are, since Ollama puts those in prompts."""
        blobs = self.layers.get(kind)
        return blobs[-1].read_bytes().decode(errors="replace") if blobs else ""

    def _json(self, kind: str, form: type[Any]) -> Any:
        source = f"the {kind} of Ollama's {self.name}"
        value = parse_json(self._text(kind) or "null", source) or form()
        if not isinstance(value, form):
            raise ModelError(f"{source} are damaged")
        return value


def stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [Path(os.path.expanduser(chosen))]
    return [Path(os.path.expanduser("~/.ollama/models")), *map(Path, SERVICE_STORES)]


def manifest_paths() -> Iterator[Path]:
    for store in stores():
        with suppress(OSError):  # A service's store may be closed to this user.
            yield from sorted(filter(Path.is_file, store.glob("manifests/*/*/*/[!.]*")))


def _name_of(manifest: Path) -> str:
    host, owner, model, tag = manifest.parts[-4:]
    lead = [host, owner] if host != HOST else [] if owner == OWNER else [owner]
    return f"{'/'.join([*lead, model])}:{tag}"


def usual_name(name: str) -> str:
    """Returns the form that all spellings of a model's name share."""
    name = name.strip().lower().removeprefix("https://").removeprefix("ollama.com/")
    name = name.removeprefix(f"{HOST}/").removeprefix(f"{OWNER}/").removesuffix(f":{TAG}")
    return re.sub(r"^huggingface\.co/", "hf.co/", name)


def modelfile_of(name: str, revision: str | None = None) -> Modelfile | None:
    """Returns the model that has this name in the store. A path that exists comes first."""
    if revision or os.path.exists(os.path.expanduser(name)):
        return None
    wanted = usual_name(name)
    found = (path for path in manifest_paths() if usual_name(_name_of(path)) == wanted)
    return next((Manifest(path).modelfile() for path in found), None)
