"""Installs a wheel of dist/ into a foreign Python, and runs the tests of tests/wheel there.

It needs the test tools of `make test`, with which it makes the models.
"""

import argparse
import hashlib
import sys
from pathlib import Path

from foreign import Python, under_qemu, under_wine, wheel_for
from toolbox import CACHE, ROOT, is_made, note_made, run

PYTEST = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "--confcutdir=tests/wheel"]
MAKERS = ("wheel/prepare.py", "hashed.py", "bits.py", "backends/recorded_bits.json")
CUDA = ("cuda-bindings>=13,<14", "nvidia-cuda-nvrtc>=13,<14")
# These are enough where the other wheel of a system, or another CPU, has had all tests.
FEW = "those_that_the_cpu_has or (recorded and llama3 and q4_0)"


def models() -> Path:
    """Returns the folder of the tests' models, and makes it again if their recipe has changed."""
    folder = CACHE / "models"
    recipe = hashlib.sha256(b"".join((ROOT / "tests" / name).read_bytes() for name in MAKERS))
    if not is_made(folder / "made", recipe.hexdigest()):
        run(sys.executable, "tests/wheel/prepare.py", folder)
        note_made(folder / "made", recipe.hexdigest())
    return folder


def test(python: Python, *arguments: str, **variables: str) -> None:
    folder = python.path(models())
    python.run(*PYTEST, "tests/wheel", *arguments, FORERUN_TEST_MODELS=folder, **variables)


def on_windows(arguments: list[str]) -> None:
    (python := under_wine("3.12", *CUDA)).install(wheel_for("windows", "3.12"))
    test(python, *arguments)
    (python := under_wine("3.11")).install(wheel_for("windows", "3.11"))
    test(python, "-k", f"{FEW} or test_system")


def on_arm(arguments: list[str]) -> None:
    (python := under_qemu()).install(wheel_for("linux-arm", "3.12"))
    test(python, *arguments, FORERUN_TEST_BEST_ISA="i8mm")
    for cpu, isa in ("neoverse-n1", "neon"), ("cortex-a53", "scalar"):
        test(under_qemu(cpu=cpu), "-k", FEW, FORERUN_TEST_BEST_ISA=isa)


if __name__ == "__main__":
    systems = {"windows": on_windows, "arm": on_arm}
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.")
    parser.add_argument("system", choices=systems)
    options, others = parser.parse_known_args()
    systems[options.system](others)
