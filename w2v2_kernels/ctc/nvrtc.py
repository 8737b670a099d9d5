"""Compiling the beam search kernel with NVRTC, which comes with PyTorch's CUDA builds and needs no toolkit or GPU."""

import hashlib
import os
import posixpath
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import _native

_KERNEL = "cuda/kernel.cu"
# With multiply and add fused, scores would differ from the host's in their last bits, and then texts could.
_FLAGS = ("--std=c++17", "--fmad=false", "--device-as-default-execution-space")


def checked(returned: tuple[Any, ...]) -> Any:
    """The value that a call through `cuda.bindings` returns after its status, if any."""
    status, *values = returned
    if status:
        raise RuntimeError(f"the CUDA back end of beam search failed with {status.name}")
    return values[0] if len(values) == 1 else values


def cubin(capability: int) -> bytes:
    """The kernel for one GPU, such as 90. It is compiled once, and kept in the user's cache folder if there is one."""
    from cuda.bindings import nvrtc

    # A GPU that is newer than NVRTC runs code for the earlier ones of its generation.
    known = set(checked(nvrtc.nvrtcGetSupportedArchs()))
    capability = max(known.intersection(range(capability // 10 * 10, capability + 1)), default=capability)
    inputs = capability, checked(nvrtc.nvrtcVersion()), _FLAGS, _native.kernel_sources()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "w2v2-kernels")
    path = cache / f"beam-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]}.cubin"
    with suppress(OSError):
        return path.read_bytes()
    image = compile_kernel(capability)
    with suppress(OSError):
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=cache, delete=False) as file:
            file.write(image)
            file.flush()
            os.fsync(file.fileno())  # The driver takes no length, so it would read past a file that a crash cut short.
        os.replace(file.name, path)  # Other processes see the whole file or none.
    return image


def compile_kernel(capability: int) -> bytes:
    from cuda.bindings import nvrtc

    program = checked(nvrtc.nvrtcCreateProgram(_with_headers(_KERNEL, set()), _KERNEL.encode(), 0, [], []))
    try:
        flags = [flag.encode() for flag in (*_FLAGS, f"--gpu-architecture=sm_{capability}")]
        if nvrtc.nvrtcCompileProgram(program, len(flags), flags)[0]:
            log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"NVRTC cannot compile beam search for sm_{capability}:\n{log[:-1].decode()}")
        image = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, image))
        return bytes(image)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _with_headers(name: str, seen: set[str]) -> bytes:
    """NVRTC knows a header in memory by how `#include` spells it, and ours go by several relative paths."""
    if name in seen:
        return b""
    seen.add(name)

    def header(match: re.Match[bytes]) -> bytes:
        return _with_headers(posixpath.normpath(f"{name}/../{match[1].decode()}"), seen)

    return re.sub(rb'#include "(.+)"', header, _native.kernel_sources()[name].replace(b"#pragma once", b""))
