"""What the GPU's kernels have in common: the closed form, logits, and how they are launched.

A kernel keeps each logit as a *score*: the product of a query and a key, or under soft-capping its
hyperbolic tangent. The logit is ``unit`` times the score. Scores lose their maximum before they
are scaled, so the largest amplitude is exactly 1 however large the logits are.
"""

import inspect
import math
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qiattn.logits import MASK_GAP
from qiattn.torch.kernels import closed_form
from qiattn.torch.kernels.closed_form import Head

#: Strides are passed in units of this many elements, so the compiler knows that rows are aligned.
ALIGNMENT = tl.constexpr(8)
GAP = tl.constexpr(MASK_GAP)
HIDDEN = tl.constexpr(-math.inf)
#: The maximum of no scores. With -inf, the difference of two such maxima would be NaN.
LOWEST = tl.constexpr(-3e38)
#: A bound on what is marked is lowered by this factor, so that rounding cannot hide a marked key.
MARGIN = tl.constexpr(0.99)
_HALF_LOG2_E = tl.constexpr(0.5 / math.log(2))
_TABLE_WIDTH = tl.constexpr(len(Head._fields))

# Triton looks up a function's callees and annotations in its globals, and takes only its own there.
_closed_form_globals = {**vars(closed_form), "tl": tl, "Any": tl.tensor}


def _for_triton(function: Callable[..., Any]) -> Any:
    copy = FunctionType(function.__code__, _closed_form_globals)
    _closed_form_globals[function.__name__] = triton.jit(copy)
    return _closed_form_globals[function.__name__]


least_marked = _for_triton(closed_form.least_marked)
walk = _for_triton(closed_form.walk)
blend = _for_triton(closed_form.blend)
gradient_terms = _for_triton(closed_form.gradient_terms)
slope = _for_triton(closed_form.slope)


def kernel(function: Callable[..., None]) -> Any:
    """``triton.jit``, but with one compiled kernel for all values of the integer arguments."""
    parameters = inspect.signature(function).parameters.values()
    integers = [each.name for each in parameters if each.annotation in (tl.int32, tl.int64)]
    return triton.jit(function, do_not_specialize=integers)


def launch(function: Any, programs: int, *arguments: Any, **options: Any) -> None:
    """Queue a kernel on the current stream of the first argument's device."""
    if programs:
        with torch.cuda.device_of(arguments[0]):
            function[(programs,)](*arguments, enable_fp_fusion=True, **options)


def aligned(tensor: Tensor) -> tuple[Tensor, int, int, int]:
    """A ``[batch, heads, tokens, width]`` tensor, copied if need be, and its outer strides."""
    unit = ALIGNMENT.value
    batch, head, token, channel = tensor.stride()
    if channel != 1 or (batch | head | token) % unit or tensor.data_ptr() % 16:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
        batch, head, token, _ = tensor.stride()
    return tensor, batch // unit, head // unit, token // unit


def padding_arguments(padding: Tensor | None) -> tuple[Tensor | None, int]:
    """The padding as bytes, and its stride from one sequence to the next."""
    if padding is None:
        return None, 0
    padding = padding.contiguous().view(torch.uint8)
    return padding, padding.stride(0) if len(padding) > 1 else 0


def score_arguments(scale: float, softcap: float) -> tuple[float, float | None]:
    """``unit``, and what :func:`scores` multiplies by before soft-capping, if there is any."""
    return (float(softcap), scale / softcap) if softcap else (float(scale), None)


@triton.jit
def head_at(table: tl.tensor, head: tl.tensor) -> Head:
    """Rows of the table: one for a scalar ``head``, and several for a block."""
    at = table + head * _TABLE_WIDTH
    return Head(
        tl.load(at),
        tl.load(at + 1),
        tl.load(at + 2),
        tl.load(at + 3),
        tl.load(at + 4),
        tl.load(at + 5),
        tl.load(at + 6),
        tl.load(at + 7),
    )


@triton.jit
def rows_at(starts: tl.tensor, wanted: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """The rows at these pointers, widened with zeros to a power of two. Unwanted ones are not read.

    ``wanted`` is None for all of them.
    """
    channels = channel_range(width)[None, :]
    if wanted is None:
        rows = tl.load(starts[:, None] + channels, channels < width, 0.0)
    else:
        rows = tl.load(starts[:, None] + channels, wanted[:, None] & (channels < width), 0.0)
    return rows


@triton.constexpr_function
def padded(width: int) -> int:
    """Blocks have a power of two on each side, and products need at least 16."""
    return max(16, 1 << (width - 1).bit_length())


@triton.jit
def channel_range(width: tl.constexpr) -> tl.tensor:
    return tl.arange(0, padded(width))


@triton.jit
def product(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """``total + left @ right``, summed in float32. Float32 inputs keep their precision."""
    return tl.dot(left.to(right.dtype), right, total, input_precision="tf32x3")


@triton.jit
def scores(query: tl.tensor, key: tl.tensor, cap_scale: tl.tensor) -> tl.tensor:
    found = product(query, tl.trans(key), None)
    if cap_scale is not None:
        found = 1 - 2 / (1 + tl.exp(2 * cap_scale * found))
    return found


@triton.jit
def amplitudes(score: tl.tensor, top: tl.tensor, unit: tl.tensor) -> tl.tensor:
    """``u``, for scores whose maximum is ``top``."""
    return tl.exp2((score - top) * (unit * _HALF_LOG2_E))


@triton.jit
def is_live(score: tl.tensor, top: tl.tensor, unit: tl.tensor) -> tl.tensor:
    """Whether a score is near enough to the maximum to take part."""
    return (score - top) * unit >= -GAP


@triton.jit
def least_seen(score: tl.tensor) -> tl.tensor:
    """Each row's least score that is not hidden."""
    return tl.min(tl.where(score == HIDDEN, -LOWEST, score), 1)
