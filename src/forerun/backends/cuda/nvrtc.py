"""Compiles the kernels with NVRTC, which needs no GPU, toolkit or host compiler."""

from typing import Any, NamedTuple

from forerun.backends.cuda.builds import cached
from forerun.backends.cuda.device import DeviceError
from forerun.backends.cuda.source import DEFINES, MAIN, Files, KernelSet, digest_of
from forerun.errors import import_extra

# The last four keep the CPU's bits.
OPTIONS = ["-std=c++17", "-default-device", "-no-cache", "-Xptxas=-v", *DEFINES]
OPTIONS += ["-fmad=false", "-ftz=false", "-prec-div=true", "-prec-sqrt=true"]


class Compiled(NamedTuple):
    cubin: bytes  # and not PTX, which a driver that is older than NVRTC cannot read
    log: str


def _call(name: str, *arguments: Any) -> list[Any]:
    nvrtc = import_extra("cuda.bindings.nvrtc", "cuda")
    try:
        status, *results = getattr(nvrtc, name)(*arguments)
    except RuntimeError:  # The bindings find no library.
        raise DeviceError("NVRTC is needed: run `pip install 'forerun[cuda]'`") from None
    if status:
        raise DeviceError(f"{name} failed with {status.name}")
    return list(results)


def version() -> tuple[int, int]:
    major, minor = _call("nvrtcVersion")
    return major, minor


def architectures() -> list[int]:
    """Returns those that it compiles for, such as 86 for sm_86."""
    return list(_call("nvrtcGetSupportedArchs")[0])


def _fetched(what: str, program: Any) -> bytes:
    buffer = bytearray(_call(f"nvrtcGet{what}Size", program)[0])
    _call(f"nvrtcGet{what}", program, buffer)
    return bytes(buffer)


def compile_files(files: Files, architecture: int) -> Compiled:
    headers = files | dict.fromkeys(["cstddef", "cstdint", "cstring"], files["gpu/standard.h"])
    texts, names = ([each.encode() for each in part] for part in (headers.values(), headers))
    main = f'#include "{MAIN}"'.encode()
    (program,) = _call("nvrtcCreateProgram", main, b"main.cu", len(names), texts, names)
    try:
        options = [each.encode() for each in (*OPTIONS, f"-arch=sm_{architecture}")]
        try:
            _call("nvrtcCompileProgram", program, len(options), options)
        except DeviceError as error:
            error.add_note(_fetched("ProgramLog", program).decode(errors="replace"))
            raise
        return Compiled(_fetched("CUBIN", program), _fetched("ProgramLog", program).decode())
    finally:
        _call("nvrtcDestroyProgram", program)


def cubin_of(wanted: KernelSet, architecture: int) -> bytes:
    files = wanted.files()
    name = f"sm_{architecture}-{digest_of(files, [version(), OPTIONS])}"
    doing = "Compiling the GPU's kernels, once"
    return cached(name, doing, lambda: compile_files(files, architecture).cubin)
