"""Sets up a Windows Python under Wine, or an Arm one under qemu, and installs a wheel into it."""

import os
import shlex
import shutil
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

from cross import TARGETS
from toolbox import CACHE, DIST, ROOT, conda, debian, is_made, note_made, run
from wheels import ABIS, tools, zig

TEST_TOOLS = ("pip", "pytest", "openai")
# Wine 8 lacks this library of Windows, from which Rust's packages take their random numbers.
BCRYPT_PRIMITIVES = """
unsigned char SystemFunction036(void* buffer, unsigned long size);
__declspec(dllexport) int ProcessPrng(void* buffer, unsigned long long size) {
  return SystemFunction036(buffer, size);
}
"""


class Python(NamedTuple):
    """A Python is an interpreter with the command and the variables that start it."""

    command: list[str]
    variables: dict[str, str]
    site: Path  # its packages
    drive: str = ""  # under which it sees this machine's files

    def path(self, path: Path) -> str:
        return f"{self.drive}{path}"

    def run(self, *arguments: object, **variables: str) -> None:
        # Under Wine 8, Python does not start if one of its standard streams is a file.
        through_pipes = ["bash", "-o", "pipefail", "-c", ': | "$@" 2>&1 | cat', "-"]
        run(*through_pipes, *self.command, *arguments, env=self.variables | variables)

    def install(self, wheel: Path) -> None:
        """Has its own pip install the wheel, and so judge the wheel's tags and requirements."""
        # Under Wine, pip finds no file to uninstall, and would then keep an earlier build.
        for earlier in self.site.glob("forerun*"):
            shutil.rmtree(earlier)
        pip = ["-m", "pip", "--isolated", "--quiet", "--disable-pip-version-check"]
        self.run(*pip, "install", "--no-index", "--no-warn-script-location", self.path(wheel))


def wheel_for(target: str, version: str) -> Path:
    found = list(DIST.glob(f"forerun-*-{ABIS[version]}-{TARGETS[target].tag}.whl"))
    if len(found) != 1:
        sys.exit(f"dist/ has {len(found)} such wheels for {target}, not one. Run `make wheels`.")
    return found[0]


def _fetch_packages(site: Path, platform: str, version: str, more: tuple[str, ...]) -> None:
    """Installs Forerun's requirements from outside. Unlike pip, uv reads markers for the target."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], *TEST_TOOLS, *more]
    if not is_made(site / "uv-made", *wanted):
        where = ["--target", site, "--python-platform", platform, "--python-version", version]
        uv = [
            tools() / "bin/uv",
            "pip",
            "install",
            "--quiet",
            "--system-certs",
            "--only-binary=:all:",
        ]
        run(*uv, "--python", tools() / "bin/python", "--link-mode=copy", *where, *wanted)
        note_made(site / "uv-made", *wanted)


def under_wine(version: str = "3.12", *more: str) -> Python:
    """Returns conda-forge's Python for Windows. The gaps of Wine 8 are filled here."""
    debian("wine", "wine", "wine64")
    folder = conda(f"wine-{version}", "win-64", f"python={version}")
    _fetch_packages(folder / "Lib/site-packages", "x86_64-pc-windows-msvc", version, more)
    (folder / "DLLs/_wmi.pyd").unlink(missing_ok=True)  # It aborts, and `platform` does without it.
    shutil.copy(ROOT / "packaging/wine_gaps.py", folder / "Lib/site-packages/sitecustomize.py")
    if not (library := folder / "bcryptprimitives.dll").exists():
        (source := folder / "bcryptprimitives.c").write_text(BCRYPT_PRIMITIVES)
        target = ["-target", TARGETS["windows"].zig, "-O3", "-g0"]
        run(zig(), "cc", *target, "-shared", source, "-ladvapi32", "-o", library, cwd=folder)
    variables = {
        "LC_ALL": "C.UTF-8",  # for the names of files. Windows's code page stays 1252.
        "PYTHONDONTWRITEBYTECODE": "",  # Each process would compile all that it imports.
        "WINEDEBUG": os.environ.get("WINEDEBUG", "-all"),
        # NumPy needs Microsoft's own C library. Nothing needs .NET, a browser or a debugger, and
        # the manager of drives makes each `stat` several times slower.
        "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree=;mshtml=;winedbg.exe=d;mountmgr.sys=d",
        "WINEPATH": f"Z:{folder}/Library/bin",
        "WINEPREFIX": str(CACHE / "wine"),
    }
    if not is_made(CACHE / "wine/made", "win10"):
        run("wine", "winecfg", "-v", "win10", env=variables)
        note_made(CACHE / "wine/made", "win10")
    return Python(
        ["wine", str(folder / "python.exe")], variables, folder / "Lib/site-packages", "Z:"
    )


def under_qemu(version: str = "3.12", cpu: str = "max,sve=off") -> Python:
    """Returns conda-forge's Python for Arm, behind a script that its child processes use too."""
    debian("qemu-aarch64", "qemu-user")
    packages = f"python={version}", "sysroot_linux-aarch64=2.34", "libstdcxx"
    folder = conda(f"qemu-{version}", "linux-aarch64", *packages)
    site = folder / f"lib/python{version}/site-packages"
    _fetch_packages(site, "aarch64-manylinux_2_34", version, ())
    script, libraries = folder / "bin/emulated-python", folder / "aarch64-conda-linux-gnu/sysroot"
    qemu = ["qemu-aarch64", "-L", libraries, "-E", f"LD_LIBRARY_PATH={folder}/lib", "-0", script]
    command = shlex.join(map(str, [*qemu, folder / f"bin/python{version}"]))
    script.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    script.chmod(0o755)
    return Python([str(script)], {"PYTHONDONTWRITEBYTECODE": "", "QEMU_CPU": cpu}, site)
