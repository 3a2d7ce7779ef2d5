"""The unary simulation against the full state vector of the exported circuits, on Qiskit."""

import numpy as np
import pytest
import torch
from qiskit import qasm2
from qiskit.quantum_info import Operator, Statevector
from torch.testing import assert_close

from qiattn import InputError
from qiattn.qvit import RBS, OrthogonalAttention, Pyramid, UnaryLoader, qasm
from qiattn.qvit.circuits import pyramid_gates, unit

VECTORS = {
    "plain": [0.3, -1.2, 0.5, 2.0, 0.1],
    "a negative last": [1, 2, 3, 4, -5],
    "a zero tail": [1, -2, 0, 0, 0],
    "a negative first alone": [-3, 0, 0, 0, 0],
    "a negative last alone": [0, 0, 0, 0, -1],
    "zeros within": [0, 2, 0, -1, 0],
    "tiny": [1e-200, -2e-200, 0, 1e-200, 0],
    "zero": [0, 0, 0, 0, 0],
}
every_vector = pytest.mark.parametrize("values", VECTORS.values(), ids=VECTORS)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def vector(values):
    return torch.tensor(values, dtype=torch.float64)


def state(program):
    circuit = qasm2.loads(program, strict=True).remove_final_measurements(inplace=False)
    assert set(circuit.count_ops()) <= {"x", "h", "cz", "ry"}
    return Statevector(circuit)


def assert_unary(program, amplitudes):
    expected = np.zeros(1 << len(amplitudes))
    expected[1 << np.arange(len(amplitudes))] = amplitudes.detach()
    np.testing.assert_allclose(state(program).data, expected, atol=1e-9)


def test_the_decomposition_is_the_whole_gate():
    cos, sin = np.cos(0.4), np.sin(0.4)
    circuit = qasm2.loads(qasm._program(2, [(0, 0.4)]).replace("x q[0];", ""))
    gate = [[1, 0, 0, 0], [0, cos, sin, 0], [0, -sin, cos, 0], [0, 0, 0, 1]]
    np.testing.assert_allclose(Operator(circuit.reverse_bits()).data, gate, atol=1e-12)


@every_vector
def test_the_loader_makes_the_vectors_direction(values):
    x = vector(values)
    scaled = x / x.abs().max()
    expected = scaled / scaled.norm() if x.any() else vector([1, 0, 0, 0, 0])
    assert_close(UnaryLoader()(x), expected)
    assert_close(unit(x), expected)
    assert_unary(qasm.state_circuit(x), expected)


@every_vector
def test_the_pyramids_amplitudes(values):
    x, pyramid = vector(values), Pyramid(5).double()
    assert_unary(qasm.state_circuit(x, pyramid), pyramid(UnaryLoader()(x)))


@pytest.mark.parametrize("head", [0, 1])
def test_each_score_is_the_chance_of_measuring_the_first_wire(head):
    layer, vectors = OrthogonalAttention(10, heads=2).double(), vector(list(VECTORS.values()))
    scores = layer.scores(vectors.repeat(1, 2)[None])[0, head]
    for i, j in np.ndindex(scores.shape):
        program = qasm.attention_circuit(vectors[i], vectors[j], layer.pyramid, head)
        assert state(program).probabilities([0])[1] == pytest.approx(scores[i, j].item(), abs=1e-9)


@pytest.mark.parametrize("wires", [2, 3, 4, 9, 17, 18, 33, 70])
def test_a_pyramid_is_its_gates_in_turn_and_is_orthogonal(wires):
    pyramid, x = Pyramid(wires), torch.randn(3, wires)
    order = [wire for _, wire in pyramid_gates(wires)]
    assert len(order) == wires * (wires - 1) // 2
    assert wires != 4 or order == [0, 1, 0, 2, 1, 0]
    gates = torch.nn.Sequential(*map(RBS, order, pyramid.angles.tolist()))
    assert_close(pyramid(x), gates(x), atol=1e-4, rtol=0)
    assert_close(pyramid.matrix() @ pyramid.matrix().T, torch.eye(wires), atol=1e-5, rtol=0)


def test_gradients_match_finite_differences():
    layer, tokens = OrthogonalAttention(6, heads=2).double(), torch.randn(2, 3, 6).double()

    def run(tokens, angles):
        return torch.func.functional_call(layer, {"pyramid.angles": angles}, tokens)

    assert torch.autograd.gradcheck(run, (tokens.requires_grad_(), layer.pyramid.angles))
    assert torch.autograd.gradcheck(UnaryLoader(), tokens)


@every_vector
def test_gradients_stay_finite(values):
    x = vector(values).float().requires_grad_()
    (UnaryLoader()(x) + unit(x)).sum().backward()
    assert x.grad.isfinite().all()


def test_shot_noise_is_binomial_and_only_in_evaluation():
    layer, tokens = OrthogonalAttention(4), torch.randn(1, 3, 4).expand(4000, -1, -1)
    exact, layer.shots = layer.scores(tokens).detach(), 50
    assert torch.equal(layer.scores(tokens), exact)
    noisy = layer.eval().scores(tokens)
    assert_close(noisy.mean(0), exact[0], atol=0.005, rtol=0)
    assert_close(noisy.var(0), exact[0] * (1 - exact[0]) / 50, atol=1e-4, rtol=0.15)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Pyramid(4)(torch.ones(2, 5)), r"must be 4 long: the shape is \(2, 5\)"),
        (lambda: Pyramid(1), "2 to 256 wires"),
        (lambda: RBS(2)(torch.ones(3)), "does not fit 3 wires"),
        (lambda: UnaryLoader()(torch.ones(1)), "2 or more wires"),
        (lambda: OrthogonalAttention(8, 3), "does not divide"),
        (lambda: qasm.state_circuit(torch.ones(3), Pyramid(4)), "does not fit 4 wires"),
        (lambda: qasm.state_circuit(torch.ones(4), Pyramid(4), head=1), "no head 1"),
    ],
)
def test_a_wrong_shape_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
