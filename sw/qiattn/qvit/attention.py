"""Orthogonal attention, and the classical attention that it is compared with."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from qiattn.errors import InputError
from qiattn.qvit.circuits import Pyramid, check_width, unit


class _Attention(nn.Module):
    """Self-attention over ``[batch, tokens, dimension]``.

    Attributes:
        softmax: makes the map from the scores. For QI-Attn, set it to ``qi_softmax``.
    """

    def __init__(self, dimension: int, heads: int) -> None:
        super().__init__()
        if heads < 1 or dimension % heads:
            raise InputError(f"a dimension of {dimension} does not divide among {heads} heads")
        self.dimension, self.heads = dimension, heads
        self.softmax: Callable[[Tensor], Tensor] = partial(torch.softmax, dim=-1)
        self.value, self.output = nn.Linear(dimension, dimension), nn.Linear(dimension, dimension)

    def scores(self, tokens: Tensor) -> Tensor:
        """``[batch, heads, i, j]``: how much token i attends to token j, before the softmax."""
        raise NotImplementedError

    def forward(self, tokens: Tensor) -> Tensor:
        check_width(tokens, self.dimension)
        mixed = self.softmax(self.scores(tokens)) @ self._by_head(self.value(tokens))
        output: Tensor = self.output(mixed.transpose(-2, -3).flatten(-2))
        return output

    def _by_head(self, tokens: Tensor) -> Tensor:
        return torch.unflatten(tokens, -1, (self.heads, -1)).transpose(-2, -3)


class OrthogonalAttention(_Attention):
    """Each score is what a circuit measures: load x_i, apply the pyramid, unload x_j.

    Attributes:
        shots: if set, each score in evaluation is the share of this many runs of its circuit.
    """

    def __init__(self, dimension: int, heads: int = 1) -> None:
        super().__init__(dimension, heads)
        self.pyramid = Pyramid(dimension // heads, heads)
        self.shots: int | None = None

    def scores(self, tokens: Tensor) -> Tensor:
        states = unit(self._by_head(tokens))
        chances: Tensor = (self.pyramid(states) @ states.mT).square()
        if self.shots and not self.training:
            runs = torch.full_like(chances, self.shots)
            return torch.binomial(runs, chances.detach().clamp(max=1)) / self.shots
        return chances


class DotProductAttention(_Attention):
    """The classical twin's."""

    def __init__(self, dimension: int, heads: int = 1) -> None:
        super().__init__(dimension, heads)
        self.query, self.key = nn.Linear(dimension, dimension), nn.Linear(dimension, dimension)

    def scores(self, tokens: Tensor) -> Tensor:
        queries, keys = self._by_head(self.query(tokens)), self._by_head(self.key(tokens))
        return queries @ keys.mT * queries.shape[-1] ** -0.5  # type: ignore[no-any-return]
