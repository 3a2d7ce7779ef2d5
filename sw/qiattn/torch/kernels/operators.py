"""The kernels as ``torch.library`` operators, so that autograd and ``torch.compile`` see them."""

from collections.abc import Callable
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from qiattn.torch.kernels import composed
from qiattn.torch.kernels.cpu import softmax as cpu_softmax
from qiattn.torch.kernels.heads import WEIGHT_COLUMN

_is_jit_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]
_KERNEL_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def is_recording() -> bool:
    """Whether a graph is being recorded, in which nothing may depend on a tensor's values."""
    return torch.compiler.is_compiling() or _is_jit_tracing()


def has_kernels(tensor: Tensor) -> bool:
    """Whether the operators take it. Anything else needs torch's own operations.

    That is another device or type, a trace that must stand without qiattn, a transform of
    ``torch.func``, or a forward derivative.
    """
    if not tensor.is_cpu or tensor.dtype not in _KERNEL_TYPES:
        return False
    if torch.compiler.is_compiling():
        # The gradient may be for torch.func, which cannot use an operator's registered one.
        # While compiling, torch.func's own input does not say that it needs one, but a view does.
        return not tensor.view_as(tensor).requires_grad and unpack_dual(tensor).tangent is None
    if _is_jit_tracing() or type(tensor) is not Tensor:
        return False
    try:
        tensor.data_ptr()
    except RuntimeError:  # a transform's wrapper has no memory of its own
        return False
    return unpack_dual(tensor).tangent is None


def is_unobserved(tensor: Tensor) -> bool:
    """Whether a kernel may be called directly, because no compiler or mode would see its operator.

    torch's dispatcher takes 4 µs, which is as long as the operator takes on a short decode step.
    """
    return not (torch.compiler.is_compiling() or torch.overrides.has_torch_function_unary(tensor))


def _operator(name: str, schema: str, cpu: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    # Not torch.library.custom_op, whose first call spends a second importing the compiler.
    torch.library.define(f"qiattn::{name}", schema)
    torch.library.impl(f"qiattn::{name}", "cpu", cpu)
    torch.library.register_fake(f"qiattn::{name}", fake)
    return getattr(torch.ops.qiattn, name).default


def _like_logits(logits: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    """A tensor like the logits, and one with a number for each row."""
    return logits.new_empty(logits.shape), logits.new_empty(logits.shape[:-1], dtype=torch.float32)


def _softmax_on_cpu(logits: Tensor, table: Tensor, _most_steps: int) -> tuple[Tensor, Tensor]:
    steps = logits.new_empty(logits.shape[:-1], dtype=torch.float32)
    return cpu_softmax.forward(logits, table, steps), steps


#: The probabilities, and each row's signed steps.
softmax = _operator(
    "softmax",
    "(Tensor logits, Tensor table, int most_steps) -> (Tensor, Tensor)",
    _softmax_on_cpu,
    _like_logits,
)
#: The gradient of the logits, and each row's gradient of its head's weight.
softmax_backward = _operator(
    "softmax_backward",
    "(Tensor logits, Tensor table, Tensor gradient) -> (Tensor, Tensor)",
    cpu_softmax.backward,
    _like_logits,
)


def _keep_for_backward(ctx: Any, inputs: tuple[Tensor, Tensor, int], output: Any) -> None:
    logits, table, ctx.most_steps = inputs
    ctx.save_for_backward(logits, table)
    ctx.mark_non_differentiable(output[1])


def _softmax_gradients(ctx: Any, gradient: Tensor, _of_steps: Tensor) -> tuple[Tensor | None, ...]:
    logits, table = inputs = ctx.saved_tensors
    if torch.is_grad_enabled():  # a second derivative, which only torch's operations give
        wanted = list(compress(inputs, ctx.needs_input_grad))
        probs, _ = composed.softmax(logits, table, ctx.most_steps)
        found = iter(torch.autograd.grad(probs, wanted, gradient, create_graph=True))
        return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)
    of_logits, by_row = softmax_backward(logits, table, gradient)
    if not ctx.needs_input_grad[1]:
        return of_logits, None, None
    of_table = torch.zeros_like(table)
    by_head = by_row.movedim(-2, 0) if len(table) > 1 else by_row
    of_table[:, WEIGHT_COLUMN] = by_head.reshape(len(table), -1).sum(1)
    return of_logits, of_table, None


torch.library.register_autograd(softmax, _softmax_gradients, setup_context=_keep_for_backward)
