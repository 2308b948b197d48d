"""Picks one model, which may be a set of parts, from the GGUF files of a folder or repository."""

import re
from collections.abc import Iterable
from pathlib import Path

from forerun.errors import ModelError

PART = re.compile(r"-(\d{5})-of-(\d{5})(?=(\.gguf)?$)", re.IGNORECASE)
QUANTIZATION = re.compile(r"(?<![a-z\d])(UD-)?([IT]?Q\d\w*|B?FP?16|FP?32)$", re.IGNORECASE)


def gguf_names(names: Iterable[str]) -> list[str]:
    """Returns the GGUF files that are models, and not vision projectors or importance matrices."""
    others = re.compile(r"mmproj[^/]*$|(^|/)imatrix[^/]*$|imatrix\.gguf$", re.IGNORECASE)
    return sorted(n for n in names if n.lower().endswith(".gguf") and not others.search(n))


def projector_for(model: str, names: Iterable[str]) -> str | None:
    """Returns the projector file that goes with a model's file, going by their names.

    One that names this model comes before one that names none, and 16 bits before other formats.
    """

    def letters(text: str) -> str:
        return re.sub(r"mmproj|model|[\W_]", "", text.lower())

    def label(name: str) -> str:
        return letters(QUANTIZATION.sub("", re.sub(r"(?i)([-._]mmproj)?\.gguf$", "", name)))

    found = [name for name in names if re.fullmatch(r"(?i)[^/]*mmproj[^/]*\.gguf", name)]
    own = [name for name in found if label(name) in letters(model)]
    if not own and len(set(map(label, found))) == 1:
        own = found
    return min(own, key=lambda n: (-len(label(n)), "16." not in n, n.lower()), default=None)


def names_in(folder: Path) -> list[str]:
    paths = [*folder.glob("*"), *folder.glob("*/*.gguf")]
    return gguf_names(path.relative_to(folder).as_posix() for path in paths)


def _models(names: list[str]) -> dict[str, list[str]]:
    """Returns each model's parts, in order, by the stem of their names."""
    models: dict[str, list[str]] = {}
    for name in sorted(names, key=lambda name: (bool(PART.search(name)), name)):
        parts = models.setdefault(PART.sub("", name)[: -len(".gguf")], [])
        # A model may be there both whole and in parts. The first form is enough.
        if not parts or PART.sub(r"of-\2", name) == PART.sub(r"of-\2", parts[0]):
            parts.append(name)
    return models


def by_label(names: list[str]) -> dict[str, list[str]]:
    """Returns each model's parts, by a short tag that picks it."""
    models, labelled = _models(names), {}
    for stem in sorted(models):
        short = QUANTIZATION.search(stem)
        labelled[short[0] if short and _match(models, short[0]) == stem else stem] = models[stem]
    return labelled


def choose(source: str, names: list[str], tag: str) -> list[str]:
    """Returns the parts, in order, of the model whose name ends in `tag`, or raises an error that
    lists the choices.
    """
    models = _models(names)
    if stem := _match(models, tag):
        return models[stem]
    if not (labels := list(by_label(names))):
        raise ModelError(f"{source} has no GGUF files")
    problem = f"has no single GGUF file for {tag!r}" if tag else "holds GGUF files"
    raise ModelError(
        f"{source} {problem}. Choose one, as in {source}:{labels[0]}, from: {', '.join(labels)}"
    )


def _match(stems: Iterable[str], tag: str) -> str | None:
    """Returns the one stem that a tag means, or None.

    Of `m-Q4_0` and `m-UD-Q4_0`, the tag Q4_0 means the first. Of `a-Q4_0` and `b-Q4_0`, neither.
    """
    tag = PART.sub("", tag).lower().removesuffix(".gguf")
    ending = re.compile(rf"(^|[-._/]){re.escape(tag)}$", re.IGNORECASE)
    found = sorted((stem for stem in stems if tag and ending.search(stem)), key=len)
    leads = [stem[: -len(tag)].rpartition("/")[2] for stem in found]
    is_clear = all(lead.startswith(leads[0]) and lead != leads[0] for lead in leads[1:])
    return found[0] if found and is_clear else None
