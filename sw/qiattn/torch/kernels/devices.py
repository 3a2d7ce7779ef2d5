"""Which tensors have fused kernels, and where those kernels are."""

import os
import shutil
import sysconfig
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from qiattn.torch.kernels import cpu

_KERNEL_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_OLDEST_GPU = (8, 0)
is_jit_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]


def _why_no_triton() -> str | None:
    if torch.version.cuda is None:
        return "this torch is not a CUDA build"
    if find_spec("triton") is None:
        return "Triton is not installed"
    has_compiler = any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
    if not has_compiler or not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Triton needs a C compiler and Python's headers"
    return None


_NO_TRITON = _why_no_triton()


def why_no_gpu_kernels(device: torch.device) -> str | None:
    """Why tensors on this CUDA device get torch's own operations. None if they get the kernels."""
    if _NO_TRITON is None and torch.cuda.get_device_capability(device) < _OLDEST_GPU:
        return "the kernels need an Ampere GPU or a later one"
    return _NO_TRITON


def has_kernels(tensor: Tensor) -> bool:
    """Whether the kernels take it. Anything else needs torch's own operations.

    That is another device or type, a trace that must stand without qiattn, a transform of
    ``torch.func``, or a forward derivative.
    """
    if tensor.dtype not in _KERNEL_TYPES:
        return False
    if not tensor.is_cpu and (not tensor.is_cuda or why_no_gpu_kernels(tensor.device)):
        return False
    if torch.compiler.is_compiling():
        # The gradient may be for torch.func, which cannot use an operator's registered one.
        # While compiling, torch.func's own input does not say that it needs one, but a view does.
        return not tensor.view_as(tensor).requires_grad and unpack_dual(tensor).tangent is None
    if is_jit_tracing() or type(tensor) is not Tensor:
        return False
    try:
        tensor.data_ptr()
    except RuntimeError:  # a transform's wrapper has no memory of its own
        return False
    return unpack_dual(tensor).tangent is None


def kernels_for(tensor: Tensor) -> Any:
    """The package with the kernels for its device. Both packages have the same functions."""
    return cpu if tensor.is_cpu else _gpu()


def is_recording() -> bool:
    """Whether a graph is being recorded, in which nothing may depend on a tensor's values."""
    return torch.compiler.is_compiling() or is_jit_tracing()


def is_unobserved(tensor: Tensor) -> bool:
    """Whether a kernel may be called directly, because no compiler or mode would see its operator.

    torch's dispatcher takes 4 µs, which is as long as the operator takes on a short decode step.
    """
    return not (torch.compiler.is_compiling() or torch.overrides.has_torch_function_unary(tensor))


@cache
def _gpu() -> Any:
    return import_module("qiattn.torch.kernels.gpu")
