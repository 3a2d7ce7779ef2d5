"""Results that have no gradient, and say so."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from qiattn.errors import InputError

NOT_THROUGH_SEARCH = "the search has no gradients: call model.train(), or leave out search="


def without_gradient(result: Tensor, reason: str, source: Tensor | None = None) -> Tensor:
    """Keep a result in the graph, so that training fails instead of silently skipping it.

    ``source`` is what it was computed from, if that is still at hand.
    """
    if not torch.is_grad_enabled():
        return result
    source = torch.empty(0, requires_grad=True) if source is None else source
    kept: Tensor = _Refusal.apply(source, [result], reason)
    return kept


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _source: Tensor, result: list[Tensor], reason: str) -> Tensor:
        ctx.reason = reason
        return result[0]  # in a list, or autograd would take it for a view of an input

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise InputError(ctx.reason)
