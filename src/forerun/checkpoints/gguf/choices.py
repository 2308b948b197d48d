"""Picks one model, which may be a set of parts, from the GGUF files of a folder or repository."""

import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from forerun.errors import ModelError, logger

PART = re.compile(r"-(\d{5})-of-(\d{5})(?=(\.gguf)?$)", re.IGNORECASE)
QUANTIZATION = re.compile(
    r"(?<![a-z\d])(UD-)?([IT]?Q\d\w*|B?FP?16|FP?32|(MX|NV)FP4\w*)$", re.IGNORECASE
)
NO_MODEL = re.compile(r"mmproj[^/]*$|(^|/)imatrix[^/]*$|imatrix\.gguf$", re.IGNORECASE)
DRAFTER = re.compile(r"(mtp|dflash|eagle3|dspark)-[^/]*$")  # as llama.cpp names them
# With no tag, the first of these that fits is taken. llama.cpp tries only the first two.
DEFAULT_TAGS = """Q4_K_M Q8_0 Q4_K_XL Q4_K_S Q5_K_M Q6_K IQ4_XS IQ4_NL MXFP4 Q4_0 Q5_K_S Q3_K_XL
Q3_K_M IQ3_M Q3_K_S IQ3_XXS Q2_K_XL Q2_K""".split()  # noqa: SIM905

Models = dict[str, list[str]]  # each model's parts, in order, by the stem of their names


def gguf_names(names: Iterable[str]) -> list[str]:
    """Returns the GGUF files that are models or drafters, and not vision projectors or importance
    matrices.
    """
    return sorted(n for n in names if n.lower().endswith(".gguf") and not NO_MODEL.search(n))


def names_in(folder: Path) -> list[str]:
    paths = [*folder.glob("*"), *folder.glob("*/*.gguf")]
    return gguf_names(path.relative_to(folder).as_posix() for path in paths)


def stem_of(name: str) -> str:
    """Returns a file's name without its ending and its number in a set."""
    return re.sub(r"(?i)\.gguf$", "", PART.sub("", name))


def has_all_parts(parts: list[str]) -> bool:
    numbered = PART.search(parts[0])
    return len(parts) == (int(numbered[2]) if numbered else 1)


def by_label(names: list[str]) -> Models:
    """Returns the parts of each model and drafter, by a short tag that picks it."""
    models, labelled = _models(names), {}
    for stem in sorted(models):
        short = QUANTIZATION.search(stem)
        is_clear = short and _candidates(models, short[0]) == [stem]
        labelled[short[0] if short and is_clear else stem] = models[stem]
    return labelled


def choose_in_repository(
    repo: str, names: list[str], tag: str, fits: Callable[[list[str]], bool] = lambda _: True
) -> list[str]:
    """Returns the parts of the model that llama.cpp takes for a tag. With an empty one, it is the
    soundest quantization whose parts fit, or the usual one if none does.
    """
    models = _models(names)
    found = _candidates(models, tag)
    if not tag:
        sound = [stem for each in DEFAULT_TAGS for stem in _candidates(models, each)]
        found = [stem for stem in sound if fits(models[stem])] or sound or found
    if not found:
        raise _no_choice(repo, names, tag)
    if len(_candidates(models, tag)) > 1:
        logger.info(
            "%s has several GGUF files that fit, and %s is taken", repo, models[found[0]][0]
        )
    return models[found[0]]


def choose_in_folder(folder: str, names: list[str], tag: str) -> list[str]:
    """Returns the parts of the only model that fits a tag, which may be empty.

    A folder may hold unrelated models, so none is taken for being the first.
    """
    models = _models(names)
    if len(found := _candidates(models, tag)) != 1:
        raise _no_choice(folder, names, tag)
    return models[found[0]]


def _no_choice(source: str, names: list[str], tag: str) -> ModelError:
    offered = [label for label, parts in by_label(names).items() if _is_offered(parts[0], names)]
    if not offered:
        return ModelError(f"{source} has no GGUF files")
    problem = f"has no single GGUF file for {tag!r}" if tag else "holds GGUF files"
    return ModelError(
        f"{source} {problem}. Choose one, as in {source}:{offered[0]}, from: {', '.join(offered)}"
    )


def _is_offered(name: str, names: Collection[str]) -> bool:
    """Says whether a tag may mean this file. A drafter is meant only where there is no model."""
    return not DRAFTER.search(name) or all(map(DRAFTER.search, names))


def _models(names: list[str]) -> Models:
    models: Models = {}
    for name in sorted(names, key=lambda name: (bool(PART.search(name)), name)):
        parts = models.setdefault(stem_of(name), [])
        # A model may be there both whole and in parts. The first form is enough.
        if not parts or PART.sub(r"of-\2", name) == PART.sub(r"of-\2", parts[0]):
            parts.append(name)
    return models


def _candidates(models: Models, tag: str) -> list[str]:
    """Returns the stems that a tag may mean, in the order of their files' names.

    The tag is a file's whole name, or its ending, or else a whole word anywhere in it.
    """
    tag, stems = stem_of(tag).lower(), sorted(models, key=models.__getitem__)
    if whole := [s for s in stems if tag in (s.lower(), s.lower().rpartition("/")[2])]:
        return [stem for stem in whole if stem.lower() == tag] or whole
    stems = [stem for stem in stems if _is_offered(stem, models)]
    if not tag:
        return stems
    if ending := _ending_in(stems, tag):
        return [ending]
    word = re.compile(rf"(^|[-./]){re.escape(tag)}([-.]|$)", re.IGNORECASE)
    return [stem for stem in stems if word.search(stem)]


def _ending_in(stems: list[str], tag: str) -> str | None:
    """Returns the stem that ends in a tag, if that is clear.

    Of `m-Q4_0` and `m-UD-Q4_0`, the tag Q4_0 means the first. Of `a-Q4_0` and `b-Q4_0`, neither.
    """
    ending = re.compile(rf"[-._/]{re.escape(tag)}$", re.IGNORECASE)
    found = sorted(filter(ending.search, stems), key=len)
    leads = [stem[: -len(tag)].rpartition("/")[2] for stem in found]
    is_clear = all(lead.startswith(leads[0]) and lead != leads[0] for lead in leads[1:])
    return found[0] if found and is_clear else None
