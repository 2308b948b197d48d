"""Runs commands under mpiexec."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

MPIEXEC = str(Path(sysconfig.get_path("scripts")) / "mpiexec")
FORERUN = [sys.executable, "-m", "forerun"]
CROWDED = {"MPIR_CVAR_ENABLE_HEAVY_YIELD": "1"}


def mpiexec(*words, **options):
    command = [MPIEXEC, *map(str, words)]
    options = {"env": os.environ | CROWDED, "input": ""} | options
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
