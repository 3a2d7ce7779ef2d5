"""Circuits of RBS gates, on the n amplitudes of the states with one wire set.

Such gates never leave those states, so nothing here needs the other 2^n.
"""

import math

import torch
from torch import Tensor, nn

from qiattn.errors import InputError

MAX_WIRES = 256

_BLOCK_SIDE = 16


def rotate(first: Tensor, second: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    """What an RBS gate does to the amplitudes of its two wires."""
    cos, sin = angle.cos(), angle.sin()
    return cos * first - sin * second, sin * first + cos * second


def unit(vectors: Tensor) -> Tensor:
    """The state that the loader makes of each vector. A zero vector gives the first wire's."""
    # Scaling first keeps the squares of tiny and huge components in range.
    largest = vectors.detach().abs().amax(-1, keepdim=True)
    is_zero = largest == 0
    scaled = vectors / (largest + is_zero) + nn.functional.pad(is_zero, (0, vectors.shape[-1] - 1))
    return scaled / torch.linalg.vector_norm(scaled, dim=-1, keepdim=True)  # type: ignore[no-any-return]


def check_width(vectors: Tensor, wires: int) -> None:
    """Refuse vectors of another dimension."""
    if vectors.shape[-1:] != (wires,):
        raise InputError(f"the last axis must be {wires} long: the shape is {tuple(vectors.shape)}")


class RBS(nn.Module):
    """One gate, with a learned angle, on wires ``wire`` and ``wire + 1`` of the last axis."""

    def __init__(self, wire: int = 0, angle: float = 0.0) -> None:
        super().__init__()
        self.wire, self.angle = wire, nn.Parameter(torch.tensor(float(angle)))

    def forward(self, amplitudes: Tensor) -> Tensor:
        wire, wires = self.wire, amplitudes.shape[-1]
        if not 0 <= wire < wires - 1:
            raise InputError(f"a gate on wires {wire} and {wire + 1} does not fit {wires} wires")
        before, first, second, after = amplitudes.tensor_split((wire, wire + 1, wire + 2), -1)
        return torch.cat([before, *rotate(first, second, self.angle), after], -1)


class UnaryLoader(nn.Module):
    """A chain of gates that turns the first wire's state into a vector's direction."""

    def forward(self, vectors: Tensor) -> Tensor:
        """The amplitudes that the chain makes. :func:`unit` gives the same, without the angles."""
        angles = self.angles(vectors)
        reaching = nn.functional.pad(angles.sin().cumprod(-1), (1, 0), value=1)
        return reaching * nn.functional.pad(angles.cos(), (0, 1), value=1)

    @staticmethod
    def angles(vectors: Tensor) -> Tensor:
        """Gate w acts on wires w and w + 1. The last one's angle carries the last sign."""
        if vectors.ndim == 0 or vectors.shape[-1] < 2:
            raise InputError(f"a loader needs 2 or more wires: the shape is {tuple(vectors.shape)}")
        x = unit(vectors)
        squares = x[..., 1:].square().flip(-1).cumsum(-1).flip(-1)
        # A zero tail has no slope to give: the square root's and the angle's are undefined there.
        is_zero = squares == 0
        tails = squares.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)
        passed_on = torch.cat([tails[..., :-1], x[..., -1:]], -1)
        return torch.atan2(passed_on, x[..., :-1] + (is_zero & (x[..., :-1] == 0)))


def pyramid_gates(wires: int) -> list[tuple[int, int]]:
    """Each gate's layer and upper wire, in the order that they act."""
    last = 2 * wires - 4
    return [(t, wire) for t in range(last + 1) for wire in range(t % 2, min(t, last - t) + 1, 2)]


class Pyramid(nn.Module):
    """An orthogonal layer: n (n - 1) / 2 gates, which can make any rotation of n dimensions.

    With ``heads``, there is one pyramid for each, and inputs are ``[..., heads, tokens, n]``.
    """

    _places: Tensor
    _identities: Tensor

    def __init__(self, wires: int, heads: int | None = None) -> None:
        super().__init__()
        if not 2 <= wires <= MAX_WIRES:
            raise InputError(f"a pyramid takes 2 to {MAX_WIRES} wires, not {wires}")
        self.wires = wires
        layer, wire = torch.tensor(pyramid_gates(wires)).T
        shape = (len(wire),) if heads is None else (heads, len(wire))
        self.angles = nn.Parameter(torch.empty(shape).uniform_(-math.pi, math.pi))
        # Multiplying whole layers would take n^4 operations. So the gates are cut along both
        # diagonals into blocks, each on few wires, and in an order in which they may act.
        diagonals = torch.stack([layer + wire, layer - wire], 1) // (2 * _BLOCK_SIDE)
        blocks, block = diagonals.unique(dim=0, return_inverse=True)
        self._span = span = min(2 * _BLOCK_SIDE, wires)
        first_wires = ((blocks[:, 0] - blocks[:, 1] - 1) * _BLOCK_SIDE + 1).clamp(0, wires - span)
        self._first_wires = first_wires.tolist()
        layer, wire = layer - diagonals.sum(1) * _BLOCK_SIDE, wire - first_wires[block]
        # A power of two, so that the layers multiply in pairs.
        layers = 1 << int(layer.max()).bit_length()
        corner = ((block * layers + layer) * span + wire) * span + wire
        places = torch.cat([corner, corner + 1, corner + span, corner + span + 1])
        self.register_buffer("_places", places, persistent=False)
        identities = torch.eye(span).expand(*shape[:-1], len(blocks) * layers, -1, -1).flatten(-3)
        self.register_buffer("_identities", identities, persistent=False)

    def matrix(self) -> Tensor:
        """W, which takes a column of amplitudes through the circuit."""
        cos, sin = self.angles.cos(), self.angles.sin()
        layers = self._identities.index_copy(-1, self._places, torch.cat([cos, -sin, sin, cos], -1))
        heads, span = self.angles.shape[:-1], self._span
        layers = layers.view(-1, span, span)
        while len(layers) > heads.numel() * len(self._first_wires):
            earlier, later = layers.unflatten(0, (-1, 2)).unbind(1)
            layers = torch.bmm(later, earlier)
        if len(self._first_wires) == 1:
            return layers.view(*heads, span, span)
        matrix = torch.eye(self.wires).to(layers).expand(*heads, -1, -1)
        blocks = layers.view(*heads, -1, span, span).unbind(-3)
        for first, block in zip(self._first_wires, blocks, strict=True):
            above, inside, below = matrix.tensor_split((first, first + span), -2)
            matrix = torch.cat([above, block @ inside, below], -2)
        return matrix

    def forward(self, amplitudes: Tensor) -> Tensor:
        check_width(amplitudes, self.wires)
        return amplitudes @ self.matrix().mT
