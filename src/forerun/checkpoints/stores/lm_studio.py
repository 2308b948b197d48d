"""Finds LM Studio's folder of models, which holds a folder OWNER/NAME for each repository."""

import os
from contextlib import suppress
from pathlib import Path

from forerun.files import read_json_object, read_text

HOMES = ("~/.lmstudio", "~/.cache/lm-studio")


def repositories() -> dict[str, Path]:
    """Returns each repository's folder, by its id."""
    homes = [Path(os.path.expanduser(each)) for each in HOMES]
    with suppress(OSError, ValueError):
        homes = [
            Path(read_text(Path(os.path.expanduser("~/.lmstudio-home-pointer"))).strip()),
            *homes,
        ]
    found: dict[str, Path] = {}
    for home in homes:
        store = home / "models"
        with suppress(OSError, ValueError, KeyError, TypeError):
            store = Path(read_json_object(home / "settings.json")["downloadsFolder"] or store)
        with suppress(OSError):
            for folder in sorted(filter(Path.is_dir, store.glob("[!.]*/[!.]*"))):
                found.setdefault(f"{folder.parent.name}/{folder.name}", folder)
    return found
