"""Which back end a call takes, Triton or plain PyTorch, and in what precision."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

_TRITON_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_ORDINARY = (Tensor, torch.nn.Parameter)


class Gpu(NamedTuple):
    """What launch settings may depend on."""

    ordinal: int
    capability: int
    multiprocessors: int

    @property
    def hopper(self) -> bool:
        """Hopper has its own tiles. Every other GPU gets tiles that fit sm_86's 99 KB of shared memory."""
        return self.capability == 90


@functools.cache
def probe(device: torch.device) -> Gpu | str:
    """The GPU behind `device`, or the reason why our Triton kernels cannot run there."""
    if device.type != "cuda" or torch.version.hip:
        return f"the tensors are on {device}, not on an NVIDIA GPU"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    properties = torch.cuda.get_device_properties(device)
    capability = 10 * properties.major + properties.minor
    if capability < 80:
        return f"{properties.name} is sm_{capability}, and the kernels need sm_80"
    return Gpu(device.index, capability, properties.multi_processor_count)


def choose(first: Tensor, *others: Tensor | None) -> Gpu | str:
    """The GPU on which Triton computes an op of these operands, or the reason why plain PyTorch does."""
    if is_dynamo_compiling():
        return "the compiler takes the plain form"
    device = first.device
    gpu = probe(device)
    if isinstance(gpu, str):
        return gpu
    if torch._C._are_functorch_transforms_active():
        return "the call is inside a torch.func transform"
    for tensor in (first, *others):
        if tensor is None:
            continue
        if tensor.dtype not in _TRITON_DTYPES:
            return f"there are no kernels for {tensor.dtype}"
        if type(tensor) not in _ORDINARY or tensor.device != device:
            return f"an operand is a {type(tensor).__name__} on {tensor.device}"
    return gpu if first.numel() else "there is nothing to compute"


def needs_grad(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def first_order(backward: Callable) -> Callable:
    """For a `backward` made of kernels. PyTorch's `once_differentiable` lets some second derivatives pass as zero."""

    @functools.wraps(backward)
    def checked(*arguments: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "our kernels have no second derivative: for create_graph=True, use torch.func or float64"
            )
        return backward(*arguments)

    return checked


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype to which autocast would bring `tensor` for a product, if it is on."""
    kind = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else None
    if kind and torch.is_autocast_enabled(kind) and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype(kind)
    return None


def product_dtype(weight: Tensor) -> torch.dtype:
    """The dtype in which PyTorch would multiply by `weight`."""
    return autocast_dtype(weight) or weight.dtype


def dot_precision(dtype: torch.dtype, *, conv: bool) -> str:
    """Triton's `input_precision`, following PyTorch's TF32 switch for convolutions or for products.

    With the switch off, three TF32 products give float32's accuracy and still run on the tensor cores.
    """
    if dtype != torch.float32:
        return "ieee"
    switch = torch.backends.cudnn.conv if conv else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return "tf32" if switch.fp32_precision == "tf32" else "tf32x3"


def beats_cublas(dtype: torch.dtype) -> bool:
    """With nothing to fuse cuBLAS is faster, except in exact float32, which it does not run on the tensor cores."""
    return dtype == torch.float32 and dot_precision(dtype, conv=False) == "tf32x3"


def to_float64(tensor: Tensor) -> Tensor:
    """On the CPU if its device may have no float64, as Apple's has not."""
    return (tensor if tensor.is_cuda else tensor.cpu()).double()


def dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor`, contiguous and in `dtype`. Looking first is several times cheaper than a `to` that does nothing."""
    return (tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous()


def check_vectors(size: int, **vectors: Tensor | None) -> None:
    """Raise unless each per-channel operand has `size` values. Kernels would read past the end of a shorter one."""
    for name, vector in vectors.items():
        if vector is not None and vector.shape != (size,):
            raise ValueError(f"{name} must have shape ({size},), not {tuple(vector.shape)}")
