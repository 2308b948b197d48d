"""Lists the models of all stores under the names that run them, and looks a name up among those."""

import difflib
import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from forerun.checkpoints.adapter import ADAPTER_WEIGHTS
from forerun.checkpoints.download import HubAccess
from forerun.checkpoints.gguf.choices import (
    DEFAULT_TAGS,
    DRAFTER,
    by_label,
    gguf_names,
    names_in,
    stem_of,
)
from forerun.checkpoints.hub import local_copy
from forerun.checkpoints.stores import lm_studio, ollama
from forerun.checkpoints.stores.downloaded import downloads
from forerun.checkpoints.weight_files import WEIGHT_FILES

HUB, OLLAMA, LM_STUDIO = "Hugging Face", "Ollama", "LM Studio"
MOST_NAME_CHARACTERS = 300


class Listed(NamedTuple):
    """A Listed is a model on this machine."""

    name: str
    store: str
    path: Path | None  # its folder or its first GGUF file, unless a part of it is missing
    size: int
    modified: float

    @classmethod
    def at(cls, name: str, store: str, path: Path, parts: Iterable[Path] = ()) -> "Listed":
        files = list(parts) or ([path] if path.is_file() else filter(Path.is_file, path.iterdir()))
        statuses = [file.stat() for file in files]
        modified = max((each.st_mtime for each in statuses), default=0)
        return cls(name, store, path, sum(each.st_size for each in statuses), modified)

    @property
    def source(self) -> str:
        """Returns what loads it, and can mean nothing else. Only its name leads to a Modelfile."""
        return self.name if self.store == OLLAMA else str(self.path)

    @property
    def digest(self) -> str:
        """Returns a hash that changes when the model does."""
        return hashlib.sha256(ascii(self).encode()).hexdigest()


def on_this_machine(access: HubAccess) -> list[Listed]:
    """Returns the models of all stores. Of those that share a name, it has the one that runs."""
    found: dict[str, Listed] = {}
    for each in (*in_ollama(), *_in_hub_cache(access), *in_lm_studio()):
        key = ollama.usual_name(each.name)
        if key not in found or (each.path and not found[key].path):
            found[key] = each
    return list(found.values())


def in_folder(folder: Path) -> list[Listed]:
    """Returns each GGUF model and each model's folder in a folder, under its file's name."""
    entries = sorted(each for each in folder.iterdir() if not each.name.startswith("."))
    files = gguf_names(each.name for each in entries if each.is_file())
    found: list[Listed] = []
    for parts in _models_among(files).values():
        with suppress(OSError):
            own = [folder / part for part in parts]
            found.append(Listed.at(stem_of(parts[0]), str(folder), own[0], own))
    for each in filter(Path.is_dir, entries):
        own_models = _in_repository(each.name, str(folder), each)
        found += [own_models[0]._replace(name=each.name)] if len(own_models) == 1 else own_models
    return found


def in_lm_studio() -> Iterator[Listed]:
    for name, folder in lm_studio.repositories().items():
        yield from _in_repository(name, LM_STUDIO, folder)


def _in_repository(name: str, store: str, folder: Path) -> list[Listed]:
    found = []
    with suppress(OSError):
        if any((folder / each).is_file() for each in (*WEIGHT_FILES, *ADAPTER_WEIGHTS)):
            found.append(Listed.at(name, store, folder))
        for tag, parts in _models_among(names_in(folder)).items():
            own = [folder / part for part in parts]
            found.append(Listed.at(f"{name}:{tag}", store, own[0], own))
    return found


def _models_among(names: list[str]) -> dict[str, list[str]]:
    return by_label([name for name in names if not DRAFTER.match(name.rpartition("/")[2])])


def _in_hub_cache(access: HubAccess) -> Iterator[Listed]:
    for name, size, modified, _ in downloads(access.cache()):
        yield Listed(name, HUB, local_copy(name, access), size, modified)


def in_ollama() -> Iterator[Listed]:
    for path in ollama.manifest_paths():
        with suppress(OSError, ValueError):  # Other files may lie there too.
            manifest = ollama.Manifest(path)
            blobs = [blob for own in manifest.layers.values() for blob in own if blob.is_file()]
            if weights := manifest.layers.get("model") or manifest.layers.get(
                "tensor"
            ):  # A model of Ollama's cloud has none.
                size, own = (
                    sum(b.stat().st_size for b in blobs),
                    weights[0] if weights[0] in blobs else None,
                )
                yield Listed(manifest.name, OLLAMA, own, size, path.stat().st_mtime)


def find(name: str, models: Sequence[Listed]) -> Listed | None:
    """Returns the model that a name means, in any letter case and with or without `:latest` or
    `hf.co/`. A repository with no tag means its usual quantization.
    """
    wanted, whole = ollama.usual_name(name), [each for each in models if each.path]
    for spelling, form in ((name, str), (wanted, ollama.usual_name), (_bare(name), _bare)):
        if found := [each for each in whole if form(each.name) == spelling]:
            return found[0]
    forms = [e for e in whole if e.store != OLLAMA and _bare(e.name).startswith(f"{_bare(name)}:")]
    usual = (e for tag in DEFAULT_TAGS for e in forms if e.name.upper().endswith(tag))
    return next(usual, forms[0] if forms else None)


def _bare(name: str) -> str:
    return ollama.usual_name(name).removeprefix("hf.co/")


def suggestion(name: str, names: Iterable[str]) -> str:
    """Returns a sentence that offers the names nearest to a mistyped one, if any is near."""
    typed = _bare(name[:MOST_NAME_CHARACTERS])

    def likeness(other: str) -> float:
        whole = _bare(other)
        forms = whole, *re.split("[/:]", whole)[whole.count("/") :][:1]
        ratios = [difflib.SequenceMatcher(None, typed, form).ratio() for form in forms]
        return max(*ratios, 0.75 * (len(typed) > 3 and typed in whole))

    scores = {each: likeness(each) for each in names}
    near = sorted((each for each in scores if scores[each] >= 0.7), key=lambda n: -scores[n])
    return f" Did you mean {' or '.join(near[:3])}?" if near else ""
