"""Finds the projector file (mmproj) that belongs to a GGUF model.

The projectors of different models may have the same width, and another model's misreads images
without any error. So one is taken only on the evidence of its name or its place.
"""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from forerun.checkpoints.gguf.choices import DRAFTER, QUANTIZATION, gguf_names, stem_of
from forerun.checkpoints.gguf.header import read_header
from forerun.errors import ModelError
from forerun.model_config import ModelConfig

PROJECTOR = re.compile(r"[^/]*mmproj[^/]*\.gguf", re.IGNORECASE)
FORMAT = re.compile(QUANTIZATION.pattern.removesuffix("$") + r"\b", re.IGNORECASE)  # anywhere
SIZE = re.compile(r"(?<![a-z\d.])e?\d+(?:\.\d+)?b(?![a-z\d])")  # such as 27b, 0.8b or e4b


def projector_for(model: str, names: Iterable[str]) -> str | None:
    """Returns the best of the projectors whose names name this model, or no model at all."""
    return next(iter(_ranked(name for name in names if _is_named_in(name, model))), None)


def projector_in_repository(model: str, names: Collection[str]) -> str | None:
    """Returns a model's projector among a repository's files.

    A fine-tune's repository may have the projector of its base model, under that one's name.
    """
    projectors = _ranked(names)
    if len(set(map(_title, projectors))) == 1 and _has_one_model(names):
        return projectors[0]
    return projector_for(model, projectors)


def projector_beside(model: Path, metadata: ModelConfig) -> Path:
    """Returns the projector that lies beside a model's file, or raises an error that says why not.

    It looks in the folder above too, since a repository keeps a model's parts in a subfolder.
    """
    own, above = model.absolute().parents[0], model.absolute().parent.parent
    is_in_subfolder = "-of-" in model.name or _is_snapshot(above)
    passed_over: list[str] = []
    for folder in (own, above) if is_in_subfolder else (own,):
        names = [each.name for each in folder.iterdir()]
        if _is_snapshot(folder) and (name := projector_in_repository(model.name, names)):
            return folder / name
        is_alone = _has_one_model([*names, model.name])
        titles = model.name, str(metadata.get("general.name", ""))
        for name in _ranked(names):
            if _belongs(folder / name, titles, is_alone):
                return folder / name
            passed_over.append(name)
    if passed_over:
        raise ModelError(
            f"{passed_over[0]} may be the projector of another model than {model}. "
            "If it is the right one, name it as mmproj."
        )
    raise ModelError(f"no projector file (mmproj) lies beside {model}; name one as mmproj")


def _belongs(projector: Path, titles: tuple[str, str], is_alone: bool) -> bool:
    """Says whether a projector is that of a model, whose `titles` are its file's name and the name
    in its metadata. `is_alone` says that the folder has no other model.
    """
    if _title(projector.name):
        return any(_is_named_in(projector.name, title) for title in titles)
    stated = str(read_header(projector).metadata.get("general.name", ""))
    sizes, own_sizes = (set(SIZE.findall(text.lower())) for text in (stated, " ".join(titles)))
    if sizes and own_sizes and not sizes & own_sizes:
        return False
    return is_alone or (bool(_title(stated)) and any(_is_named_in(stated, t) for t in titles))


def _ranked(names: Iterable[str]) -> list[str]:
    """Returns the projectors: the more telling names first, and 16 bits before other formats."""
    found = filter(PROJECTOR.fullmatch, names)
    return sorted(found, key=lambda name: (-len(_title(name)), "16." not in name, name.lower()))


def _words(name: str) -> list[str]:
    """Returns the words of a file's name, less those that tell its kind and its format."""
    stem = re.sub(r"(?i)[-._]mmproj$", "", stem_of(name.rpartition("/")[2]))
    words = re.findall(r"[^\W_]+(?:(?<=\d)\.\d+b\b)?", FORMAT.sub("", stem).lower())
    return [word for word in words if word not in ("mmproj", "model", "ggml")]


def _title(name: str) -> str:
    return "".join(_words(name))


def _is_named_in(projector: str, model: str) -> bool:
    """Says whether a projector's title is empty, or is a run of whole words of a model's name."""
    words = _words(model)
    runs = {"".join(words[i:j]) for j in range(len(words) + 1) for i in range(j + 1)}
    return _title(projector) in runs


def _has_one_model(names: Iterable[str]) -> bool:
    return len({_title(name) for name in gguf_names(names) if not DRAFTER.search(name)}) <= 1


def _is_snapshot(folder: Path) -> bool:
    """Says whether a folder is a repository's in the Hugging Face cache."""
    return folder.match("models--*/snapshots/*")
