"""Fetches the Pythons and tools that build and test the wheels, and keeps them between runs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DIST = ROOT / "dist"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "forerun-wheels"


def run(*command: object, env: dict[str, str] | None = None, cwd: Path = ROOT) -> None:
    """Runs a command with some more variables, and ends this program if it fails."""
    words = [str(word) for word in command]
    if status := subprocess.run(words, env=os.environ | (env or {}), cwd=cwd).returncode:
        sys.exit(f"`{' '.join(words)}` ended with status {status}")


def is_made(mark: Path, *recipe: str) -> bool:
    return mark.exists() and mark.read_text() == " ".join(recipe)


def note_made(mark: Path, *recipe: str) -> None:
    mark.write_text(" ".join(recipe))


def conda(name: str, platform: str, *arguments: str) -> Path:
    """Returns a folder with conda-forge's packages for a platform, which may be a foreign one."""
    folder = CACHE / name
    if not is_made(folder / "conda-made", *arguments):
        if not shutil.which("micromamba"):
            sys.exit("This needs micromamba on PATH, to fetch Pythons from conda-forge.")
        shutil.rmtree(folder, ignore_errors=True)
        source = ["--override-channels", "-c", "conda-forge", "--platform", platform]
        run("micromamba", "create", "--yes", "--quiet", "--prefix", folder, *source, *arguments)
        note_made(folder / "conda-made", *arguments)
    return folder


def host_python(version: str, *requirements: str) -> Path:
    """Returns a Python for this machine that has these packages."""
    folder = conda(f"host-{version}", "linux-64", f"python={version}", "pip")
    python = folder / "bin/python"
    if requirements and not is_made(folder / "pip-made", *requirements):
        run(python, "-m", "pip", "install", "--quiet", "--no-compile", *requirements)
        note_made(folder / "pip-made", *requirements)
    return python


def debian(program: str, *packages: str) -> None:
    """Installs Debian's packages, unless `program` is there already."""
    if shutil.which(program):
        return
    if not shutil.which("apt-get") or os.geteuid() != 0:
        sys.exit(f"This needs {program}: run `sudo apt install {' '.join(packages)}`.")
    run("apt-get", "update", "-qq")
    run("apt-get", "install", "-y", "-qq", "--no-install-recommends", *packages)
