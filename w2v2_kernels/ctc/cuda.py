"""What `w2v2::Device` in csrc/cuda/search.h asks for: memory and the stream from PyTorch, launches from the driver."""

import ctypes
import functools
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .nvrtc import checked, cubin

Mirrors = dict[tuple[torch.device, int], Tensor]
"""Copies of tables, by device and by their address on the host. Whoever owns the tables owns this."""


class Kernels:
    """kernel.cu, loaded on one GPU."""

    def __init__(self, ordinal: int) -> None:
        from cuda.bindings import driver

        self._driver = driver
        checked(driver.cuInit(0))
        device, attributes = checked(driver.cuDeviceGet(ordinal)), driver.CUdevice_attribute
        major, minor, shared_bytes = (
            checked(driver.cuDeviceGetAttribute(attribute, device))
            for attribute in (
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                attributes.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            )
        )
        self._context = checked(driver.cuDevicePrimaryCtxRetain(device))
        with self._current():
            self._module = checked(driver.cuModuleLoadData(cubin(10 * major + minor)))
            function, settings = self._function("search_in_shared_memory"), driver.CUfunction_attribute
            static = checked(driver.cuFuncGetAttribute(settings.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
            self.shared_bytes = shared_bytes - static
            dynamic = settings.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(function, dynamic, self.shared_bytes))

    def launch(self, kernel: str, job: np.ndarray, blocks: int, threads: int, shared_bytes: int, stream: int) -> None:
        arguments = ctypes.c_void_p(job.ctypes.data)
        with self._current():
            shape = blocks, 1, 1, threads, 1, 1, shared_bytes
            checked(self._driver.cuLaunchKernel(self._function(kernel), *shape, stream, ctypes.addressof(arguments), 0))

    def _function(self, name: str) -> Any:
        return checked(self._driver.cuModuleGetFunction(self._module, name.encode()))

    @contextmanager
    def _current(self) -> Iterator[None]:
        """The calling thread may have another GPU's context, or none yet."""
        checked(self._driver.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            checked(self._driver.cuCtxPopCurrent())


_load = functools.cache(Kernels)


def locate(logits: torch.device) -> tuple[torch.device, Kernels, int]:
    """The GPU that has the logits, or else the current one, with its kernels and its current stream."""
    if not torch.cuda.is_available() or torch.version.hip:
        raise ValueError('backend="cuda" needs an NVIDIA GPU, and PyTorch finds none')
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        raise ImportError('backend="cuda" needs cuda-bindings, which this build of PyTorch does not bring')
    where = logits if logits.type == "cuda" else torch.device("cuda", torch.cuda.current_device())
    return where, _load(where.index), torch.cuda.current_stream(where).cuda_stream


class Device:
    """Serves one search, and holds its memory."""

    def __init__(self, logits: torch.device, mirrors: Mirrors) -> None:
        self.where, self._kernels, self._stream = locate(logits)
        self.shared_bytes = self._kernels.shared_bytes
        self._mirrors = mirrors
        self._held: dict[int, Tensor] = {}

    def allocate(self, size: int) -> int:
        return self._hold(torch.empty(size, dtype=torch.uint8, device=self.where))

    def upload(self, data: np.ndarray) -> int:
        # CUDA stages pageable memory before the copy returns.
        return self._hold(torch.from_numpy(data).to(self.where, non_blocking=True, copy=True))

    def mirror(self, data: np.ndarray) -> int:
        key = self.where, data.ctypes.data
        if key not in self._mirrors:
            # This copy blocks, since later searches may be on other streams.
            self._mirrors.setdefault(key, torch.from_numpy(data).to(self.where, copy=True))
        return self._mirrors[key].data_ptr()

    def launch(self, kernel: str, job: np.ndarray, blocks: int, threads: int, shared_bytes: int) -> None:
        self._kernels.launch(kernel, job, blocks, threads, shared_bytes, self._stream)

    def download(self, address: int, size: int) -> int:
        copy = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self.where.type == "cuda")
        return self._hold(copy.copy_(self._held[address][:size]))

    def _hold(self, memory: Tensor) -> int:
        self._held[memory.data_ptr()] = memory
        return memory.data_ptr()
