"""Holds what Windows and the POSIX systems do in different ways.

`posix.py` and `windows.py` define the same names, and the first documents them.
"""

import sys

if sys.platform == "win32":
    from forerun.system import windows as system
else:
    from forerun.system import posix as system

__all__ = ["system"]
