"""Measures a new process's time to the first token, and its peak memory."""

import subprocess
import sys
import time
from collections.abc import Mapping

# Linux carries getrusage's peak over from the parent, so there it is read from /proc.
REPORT = """
import os, re, time
now, status = time.time(), "/proc/self/status"
if os.name == "nt":
    import psutil
    peak = psutil.Process().memory_info().peak_wset
elif os.path.exists(status):
    peak = 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open(status).read())[1])
else:
    import resource
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(now, peak, flush=True)
os._exit(0)
"""


def start(script: str, environment: Mapping[str, str] | None = None) -> tuple[float, int]:
    """Runs `script` in a new process, and returns the seconds that it took and its peak bytes. The
    script gets a `PROMPT` of five tokens.
    """
    program, began = f"PROMPT = [11, 22, 33, 44, 55]\n{script}\n{REPORT}", time.time()
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, env=environment)
    if run.returncode:
        reason = run.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ValueError(f"a start failed with status {run.returncode}: {reason}")
    ended, peak = run.stdout.split()[-2:]
    return float(ended) - began, int(peak)
