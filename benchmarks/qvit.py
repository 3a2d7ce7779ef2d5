"""The quantum vision transformer's speed, measured beside its twin and PennyLane in one run.

Exits with 1 if a training step takes over 1.5 times the twin's.
"""

import sys
from functools import partial

import click
import pennylane as qml
import torch
from softmax import medians

from qiattn.qvit import Architecture, JetClassifier, OrthogonalAttention, UnaryLoader
from qiattn.qvit.circuits import pyramid_gates
from qiattn.qvit.model import IMAGE_SHAPE
from qiattn.qvit.training import BATCH, new_optimiser, step

MOST_TIMES_TWIN = 1.5
_TOKENS = 26


def _step_ratio(dimension: int) -> float:
    inputs, labels = (torch.rand(BATCH, *IMAGE_SHAPE), torch.rand(BATCH, 2)), torch.ones(BATCH)
    models = [JetClassifier(Architecture(quantum=q, dimension=dimension)) for q in (True, False)]
    ours, twin = medians(
        [partial(step, m, new_optimiser(m), inputs, labels) for m in models], 10, 20
    )
    click.echo(
        f"A training step at dimension {dimension}: {1e3 * ours:.2f} ms, "
        f"and the twin's {1e3 * twin:.2f} ms: {ours / twin:.2f} times"
    )
    return ours / twin


def _pennylane_scores(layer: OrthogonalAttention, tokens: torch.Tensor) -> torch.Tensor:
    """One jet's scores, with every pair of tokens in one broadcast circuit."""
    wires, angles = layer.dimension, UnaryLoader.angles(tokens[0])
    loading, unloading = angles.repeat_interleave(_TOKENS, 0), angles.repeat(_TOKENS, 1)
    gates = [*enumerate(loading.T)]
    gates += zip((wire for _, wire in pyramid_gates(wires)), layer.pyramid.angles[0], strict=True)
    gates += reversed([*enumerate(-unloading.T)])

    @qml.qnode(qml.device("default.qubit", wires=wires), interface="torch")
    def circuit() -> object:
        qml.X(0)
        for wire, angle in gates:
            qml.SingleExcitation(-2 * angle, [wire, wire + 1])  # RBS, as one native gate
        return qml.probs(0)

    return circuit()[:, 1].view(1, 1, _TOKENS, _TOKENS)


@torch.no_grad()
def _beside_pennylane() -> None:
    layer, tokens = OrthogonalAttention(8), torch.randn(1, _TOKENS, 8)
    calls = [partial(layer.scores, tokens), partial(_pennylane_scores, layer, tokens)]
    torch.testing.assert_close(*(call() for call in calls), check_dtype=False, atol=1e-5, rtol=0)
    (ours,), (theirs,) = medians(calls[:1], 100, 9), medians(calls[1:], 1, 5)
    click.echo(
        f"One jet's attention scores at dimension 8: {1e3 * ours:.3f} ms, "
        f"and PennyLane's {1e3 * theirs:.0f} ms: {theirs / ours:,.0f} times"
    )


if __name__ == "__main__":
    ratio = _step_ratio(8)
    _step_ratio(64)
    _beside_pennylane()
    sys.exit(ratio > MOST_TIMES_TWIN)
