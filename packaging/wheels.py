"""Builds the wheels of every system into dist/, on one x86-64 Linux machine, and checks them.

Each system gets two: one for Python 3.11, and one with the stable ABI for 3.12 and later.
"""

import argparse
import hashlib
from pathlib import Path

from cross import TARGETS, Target, toolchain
from toolbox import CACHE, DIST, ROOT, conda, host_python, run

ABIS = {"3.12": "cp312-abi3", "3.11": "cp311-cp311"}
BUILDERS = ("scikit-build-core~=1.2", "nanobind~=3.1", "cmake", "ninja")
ZIG = "ziglang==0.17.1"


def tools() -> Path:
    """Returns the folder of the Python that has the compiler and the checkers."""
    return host_python("3.12", *BUILDERS, ZIG, "abi3audit", "auditwheel", "lief", "uv").parents[1]


def zig() -> Path:
    return tools() / "lib/python3.12/site-packages/ziglang/zig"


def python_settings(target: Target, version: str) -> dict[str, object]:
    """Returns where CMake finds the headers and the import libraries of the target's Python."""
    folder = conda(f"{target.conda}-{version}", target.conda, "--no-deps", f"python={version}")
    if target.system != "Windows":
        return {"Python_INCLUDE_DIR": folder / f"include/python{version}"}
    return {
        "Python_INCLUDE_DIR": folder / "include",
        "Python_LIBRARY": folder / f"libs/python{version.replace('.', '')}.lib",
        "Python_SABI_LIBRARY": folder / "libs/python3.lib",
    }


def build(target: Target, version: str) -> None:
    python = tools() / "bin/python" if version == "3.12" else host_python(version, *BUILDERS)
    settings = toolchain(target, zig(), CACHE / "compilers" / target.tag)
    settings |= python_settings(target, version)
    # The kernels do not depend on Python, so with ccache a system's two wheels share them.
    settings["CMAKE_CXX_COMPILER_LAUNCHER"] = conda("ccache", "linux-64", "ccache") / "bin/ccache"
    # Otherwise nanobind would ask this machine's Python for these.
    settings |= {"NB_SUFFIX": target.suffix, "NB_SUFFIX_S": target.stable_suffix}
    options = {f"cmake.define.{name}": value for name, value in settings.items()}
    options["wheel.tags"] = f"{ABIS[version]}-{target.tag}"
    options["build-dir"] = f"build/wheels/{target.tag}-{version}"
    options["install.strip"] = "false"  # The linker has done it, and this machine's tool cannot.
    script = Path(str(settings["CMAKE_CXX_COMPILER"])).read_bytes()
    variables = {
        "CCACHE_BASEDIR": str(ROOT),
        "CCACHE_COMPILERCHECK": f"string:{ZIG}-{hashlib.sha256(script).hexdigest()}",
        "CCACHE_DEPEND": "1",
        "CCACHE_DIR": str(CACHE / "objects"),
        "CCACHE_NOHASHDIR": "1",
        "FORERUN_BUILD_ISAS": "all",
        "SETUPTOOLS_EXT_SUFFIX": target.suffix,
    }
    flags = [f"--config-settings={name}={value}" for name, value in options.items()]
    pip = [python, "-m", "pip", "wheel", "--verbose", "--no-deps", "--no-build-isolation"]
    run(*pip, "--wheel-dir", DIST, *flags, ROOT, env=variables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"some of {', '.join(TARGETS)}; by default all")
    names = parser.parse_args().targets or list(TARGETS)
    if unknown := set(names) - set(TARGETS):
        parser.error(f"there is no target {min(unknown)}; choose from {', '.join(TARGETS)}")
    for name in names:
        ending = f"forerun-*-{TARGETS[name].tag}.whl"
        for stale in DIST.glob(ending):
            stale.unlink()
        for version in ABIS:
            build(TARGETS[name], version)
        run(tools() / "bin/python", ROOT / "packaging/audit.py", *sorted(DIST.glob(ending)))


if __name__ == "__main__":
    main()
