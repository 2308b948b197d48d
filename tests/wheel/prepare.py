"""Writes the models that test a wheel into a folder, with this machine's answers.

Making them needs PyTorch, which the systems under test then do without.
"""

import json
import os
import shutil
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import hashed
import tiny
from bits import real_answer

from forerun import LLM
from forerun.cli.main import main


def prepare(folder):
    shutil.rmtree(folder, ignore_errors=True)
    cases = {}
    for name, (family, format, ranks) in hashed.CASES.items():
        if ranks == 1:
            arguments = hashed.make(folder / name, family, format, ranks)
            cases[name] = arguments | {"model": arguments["model"].relative_to(folder).as_posix()}
    tiny.make_checkpoint(folder / "tiny")
    tiny.make_checkpoint(folder / "other", seed=1)
    real = folder / "smol.gguf"
    assert main(["quantize", tiny.SMOL_135M, "-q", "q8_0", "-o", str(real)]) == 0
    os.environ["FORERUN_CACHE"] = str(folder / "cache")
    expected = {"cases": cases, "real": real_answer(LLM(real))}
    shutil.rmtree(folder / "cache", ignore_errors=True)
    (folder / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    prepare(Path(sys.argv[1]).absolute())
