"""The kernels as ``torch.library`` operators, so that autograd and ``torch.compile`` see them."""

from collections.abc import Callable
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from qiattn.torch.kernels import composed, devices
from qiattn.torch.kernels.heads import WEIGHT_COLUMN
from qiattn.torch.kernels.inputs import Inputs


def _operator(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    # Not torch.library.custom_op, whose first call spends a second importing the compiler.
    torch.library.define(f"qiattn::{name}", schema)
    torch.library.impl(f"qiattn::{name}", ("cpu", "cuda"), run)
    torch.library.register_fake(f"qiattn::{name}", fake)
    return getattr(torch.ops.qiattn, name).default


def _like_logits(logits: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    """A tensor like the logits, and one with a number for each row."""
    return logits.new_empty(logits.shape), logits.new_empty(logits.shape[:-1], dtype=torch.float32)


def _softmax(logits: Tensor, table: Tensor, _most_steps: int) -> tuple[Tensor, Tensor]:
    steps = logits.new_empty(logits.shape[:-1], dtype=torch.float32)
    return devices.kernels_for(logits).softmax(logits, table, steps), steps


def _softmax_backward(logits: Tensor, table: Tensor, gradient: Tensor) -> Any:
    return devices.kernels_for(logits).softmax_backward(logits, table, gradient)


def _room_for_output(query: Tensor, _key: Tensor, value: Tensor, *_: object) -> Tensor:
    """Laid out as the queries are, so that a model's transposition of it copies nothing."""
    batch, heads, queries, _width = query.shape
    if queries > 1 and query.stride(1) < query.stride(2):
        return query.new_empty((batch, queries, heads, value.shape[3])).transpose(1, 2)
    return query.new_empty((batch, heads, queries, value.shape[3]))


def run_attention(*arguments: Any) -> Tensor:
    """What :data:`attention` does, without torch's dispatcher."""
    inputs, out = Inputs(*arguments), _room_for_output(*arguments)
    kernels = devices.kernels_for(out)
    is_step = out.shape[2] == 1 and inputs.spans is None
    (kernels.decode if is_step else kernels.prefill)(inputs, out)
    return out


#: The probabilities, and each row's signed steps.
softmax = _operator(
    "softmax",
    "(Tensor logits, Tensor table, int most_steps) -> (Tensor, Tensor)",
    _softmax,
    _like_logits,
)
#: The gradient of the logits, and each row's gradient of its head's weight.
softmax_backward = _operator(
    "softmax_backward",
    "(Tensor logits, Tensor table, Tensor gradient) -> (Tensor, Tensor)",
    _softmax_backward,
    _like_logits,
)
#: The output for the fields of :class:`Inputs`. It has no gradient: that needs the logits.
attention = _operator(
    "attention",
    "(Tensor query, Tensor key, Tensor value, Tensor table, Tensor? spans, Tensor? padding,"
    " SymInt causal_offset, SymInt window, float scale, float softcap) -> Tensor",
    run_attention,
    _room_for_output,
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
