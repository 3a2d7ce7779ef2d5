"""The circuits as OpenQASM 2, in X, H, CZ and Ry. Qubit w is wire w."""

from collections.abc import Iterable

import torch
from torch import Tensor

from qiattn.errors import InputError
from qiattn.qvit.circuits import Pyramid, UnaryLoader, pyramid_gates

#: An RBS gate's upper wire, and its angle.
Gate = tuple[int, float]


def loader_gates(vector: Tensor) -> list[Gate]:
    """The chain that loads one vector."""
    if vector.ndim != 1 or not vector.isfinite().all():
        raise InputError(f"a loader takes one finite vector, not {tuple(vector.shape)} values")
    return list(enumerate(UnaryLoader.angles(vector.to("cpu", torch.float64)).tolist()))


def layer_gates(pyramid: Pyramid, head: int = 0) -> list[Gate]:
    """One head's pyramid."""
    angles = torch.atleast_2d(pyramid.angles).tolist()
    if not 0 <= head < len(angles):
        raise InputError(f"there is no head {head}: the pyramid has {len(angles)}")
    return [(w, a) for (_, w), a in zip(pyramid_gates(pyramid.wires), angles[head], strict=True)]


def state_circuit(vector: Tensor, pyramid: Pyramid | None = None, head: int = 0) -> str:
    """Loads a vector, and applies a pyramid if there is one. Nothing is measured."""
    return _program(len(vector), _forward(vector, pyramid, head))


def attention_circuit(x_i: Tensor, x_j: Tensor, pyramid: Pyramid, head: int = 0) -> str:
    """Measures 1 with a chance of ``(x_j . W x_i)²``, for the two vectors' directions."""
    _check_fit(x_j, pyramid)
    unloading = [(wire, -angle) for wire, angle in reversed(loader_gates(x_j))]
    program = _program(pyramid.wires, [*_forward(x_i, pyramid, head), *unloading])
    return program + "creg c[1];\nmeasure q[0] -> c[0];\n"


def _forward(vector: Tensor, pyramid: Pyramid | None, head: int) -> list[Gate]:
    if pyramid is None:
        return loader_gates(vector)
    _check_fit(vector, pyramid)
    return [*loader_gates(vector), *layer_gates(pyramid, head)]


def _check_fit(vector: Tensor, pyramid: Pyramid) -> None:
    if vector.shape != (pyramid.wires,):
        raise InputError(f"a vector of {tuple(vector.shape)} does not fit {pyramid.wires} wires")


def _program(wires: int, gates: Iterable[Gate]) -> str:
    lines = ["OPENQASM 2.0;", 'include "qelib1.inc";', f"qreg q[{wires}];", "x q[0];"]
    for wire, angle in gates:
        a, b = f"q[{wire}]", f"q[{wire + 1}]"
        hadamards, cz = f"h {a}; h {b};", f"cz {a}, {b};"
        # OpenQASM's ry(t) turns by t / 2, so these are the half-angle rotations.
        turns = f"ry({angle:.17f}) {a}; ry({-angle:.17f}) {b};"
        lines.append(" ".join([hadamards, cz, turns, cz, hadamards]))
    return "\n".join(lines) + "\n"
