"""Queues kernels with little work on the host, whose speed limits a small model's decoding."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


class Kernel:
    """Like ``triton.jit``, but one compiled kernel serves all values of the integer arguments."""

    def __init__(self, function: Callable[..., None]) -> None:
        kinds = [each.annotation for each in inspect.signature(function).parameters.values()]
        integers = [at for at, kind in enumerate(kinds) if kind in (tl.int32, tl.int64)]
        self.function = triton.jit(function, do_not_specialize=integers)
        #: The places of the pointers and the floats, and where the constants begin. They come last.
        self.typed = [at for at, kind in enumerate(kinds) if kind is tl.tensor]
        self.constants = len(integers) + len(self.typed)
        self.compiled: dict[tuple[Any, ...], Any] = {}


def launch(kernel: Kernel, programs: int, *arguments: Any, **options: Any) -> None:
    """Queue a kernel on the current stream of the first argument's device."""
    device = arguments[0].get_device()
    if device >= 0 and device != torch.cuda.current_device():
        with torch.cuda.device(device):
            return launch(kernel, programs, *arguments, **options)
    if not programs:
        return None
    # Triton takes longer to find the compiled kernel than to queue it, so it is asked only once.
    variant = [device, *options.values(), *arguments[kernel.constants :]]
    for at in kernel.typed:
        each = arguments[at]
        variant.append(
            (each.dtype, each.data_ptr() % 16) if isinstance(each, Tensor) else type(each)
        )
    compiled = kernel.compiled.get(key := tuple(variant))
    if compiled is None:
        function = kernel.function[(programs,)]
        kernel.compiled[key] = function(*arguments, enable_fp_fusion=True, **options)
    else:
        compiled[programs, 1, 1](*arguments)
    return None
