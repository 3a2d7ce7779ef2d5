"""What every backend promises.

QIATTN_TEST_BACKENDS, comma separated, names the backends to test in place of the usual ones.
serve:NAME stands for tcp:// to a `qiattn serve --backend NAME` that the tests start.
This file also runs on a board: Python 3.10, numpy 1.21 and no torch.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest

import qiattn
from qiattn import Config, DeviceError, InputError
from qiattn.accuracy import distance
from qiattn.config import ORDERS

USUAL = "torch,model,rtl,rtos,serve:torch,serve:model,serve:rtl"
CHOSEN = os.environ.get("QIATTN_TEST_BACKENDS") or USUAL
BACKENDS = [name.strip() for name in CHOSEN.split(",")]
FIXED_POINT = [name for name in BACKENDS if not name.endswith("torch")]


@pytest.fixture(scope="module")
def address_of():
    """Starts one server for each backend that it is asked about."""
    servers, addresses = [], {}

    def start(name):
        if name not in addresses:
            command = [sys.executable, "-m", "qiattn", "serve", f"--backend={name}", "--port=0"]
            servers.append(subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE))
            addresses[name] = json.loads(servers[-1].stdout.readline())["address"]
        return addresses[name]

    yield start
    for server in servers:
        server.terminate()
        server.communicate(timeout=30)


@pytest.fixture(params=BACKENDS)
def backend(request, address_of):
    _, served, name = request.param.rpartition("serve:")
    with qiattn.open_backend(address_of(name) if served else name) as opened:
        yield opened


fixed_point = pytest.mark.parametrize("backend", FIXED_POINT, indirect=True)


def logits(*shape):
    return (np.random.default_rng(0).normal(size=shape) * 3).astype(np.float16)


def assert_works(backend):
    np.testing.assert_allclose(backend.run([0, 0], Config(iterations=0)), 0.5)


@pytest.mark.parametrize("order", ORDERS)
def test_matches_the_reference(backend, order):
    rows, config = logits(3, 20, 75), Config(order=order)
    probs = backend.run(rows, config)
    assert (probs.shape, probs.dtype) == (rows.shape, np.float16)
    assert np.nanmax(distance(rows, probs, config)) < 4e-4


def test_only_a_fixed_point_backend_has_a_least_threshold(backend):
    with pytest.raises(InputError) if backend.fixed_point else nullcontext():
        assert backend.run([0, 0], Config(threshold=1e-6)).tolist() == [0.5, 0.5]


@fixed_point
def test_matches_the_model_on_every_bit(backend):
    rows = np.where(np.tri(200, dtype=bool), logits(200, 200), -np.inf)
    expected = qiattn.open_backend("model").run_with_status(rows)
    result = backend.run_with_status(rows)
    assert result.probs.tobytes() == expected.probs.tobytes()
    assert result.steps.tolist() == expected.steps.tolist()
    assert len(set(result.steps)) > 1


@pytest.mark.parametrize(
    ("order", "steps"), [("fixed", 5), ("reversed", -5), ("optimal", 3), ("guarded", 2)]
)
def test_reports_the_steps_applied(backend, order, steps):
    rows = np.zeros((2, 1000))
    rows[0, :2] = [10.5, 4]
    result = backend.run_with_status(rows, Config(order=order))
    assert result.steps.tolist() == [steps, 0]


@pytest.mark.parametrize("shape", [(4, 1, 33), (4, 5, 33), (2, 3, 4, 5, 33)])
def test_each_head_may_have_its_own_settings(backend, shape):
    rows = logits(*shape).astype(np.float32)
    rows[..., 1, :, 20:] = -np.inf
    paper = Config.paper(threshold=0.1)
    configs = [paper, paper, Config(iterations=0), Config(order="reversed", threshold=0.1)]
    result = backend.run_with_status(rows, configs)
    for head, config in enumerate(configs):
        alone = backend.run_with_status(rows[..., head, :, :], config)
        np.testing.assert_allclose(
            result.probs[..., head, :, :], alone.probs, rtol=0 if backend.fixed_point else 1e-3
        )
        np.testing.assert_array_equal(result.steps[..., head, :], alone.steps)
    assert {5, 0, -5} == set(result.steps.flat)


@pytest.mark.parametrize(
    ("shape", "configs", "message"),
    [
        ((3, 2, 4), [Config()] * 2, "2 configs for 3 heads"),
        ((3, 2, 4), [Config()], "1 configs for 3 heads"),
        ((3, 2, 4), [], "0 configs for 3 heads"),
        ((2, 4), [Config()] * 2, r"not of shape \(2, 4\)"),
        ((2, 2, 4), [Config(), {}], "not dict"),
    ],
)
def test_settings_that_do_not_fit_the_heads_are_named(backend, shape, configs, message):
    with pytest.raises(InputError, match=message):
        backend.run(logits(*shape), configs)


@pytest.mark.parametrize("mask", [-np.inf, -1e4, -1e9, np.finfo(np.float32).min])
def test_masks_give_exact_zeros(backend, mask):
    rows = logits(8, 40).astype(np.float32)
    masked = np.arange(40) % 3 == 0
    probs = backend.run(np.where(masked, np.float32(mask), rows), Config.paper())
    assert not probs[:, masked].view(np.uint16).any()
    np.testing.assert_allclose(
        probs[:, ~masked], backend.run(rows[:, ~masked], Config.paper()), atol=1e-3
    )


def test_a_fully_masked_row_gives_zeros(backend):
    probs = backend.run([[-np.inf] * 3, [0, -np.inf, 0], [-np.inf] * 3])
    assert probs.tolist() == [[0, 0, 0], [0.5, 0, 0.5], [0, 0, 0]]


def test_extreme_logits_stay_probabilities(backend):
    rows = np.array([[65504, -65504, 0], [-65504] * 3, [6e-8, 0, -6e-8], [0, -30, -30]], np.float16)
    probs = backend.run(rows, Config.paper()).astype(float)
    assert ((probs >= 0) & (probs <= 1)).all()
    np.testing.assert_allclose(probs.sum(axis=1), 1, atol=1e-3)


def test_wide_logits_keep_their_differences(backend):
    row = np.array([1e6, 1e6 - 0.25, 1e6 - 2])
    np.testing.assert_allclose(backend.run(row), qiattn.reference(row), atol=5e-4)


def test_any_memory_layout_is_read_and_left_alone(backend):
    rows = logits(30, 20)
    rows.flags.writeable = False
    view = rows.T[::-1, ::2]
    np.testing.assert_array_equal(backend.run(view), backend.run(view.copy()))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (np.zeros((0, 4)), "empty"),
        (np.zeros((4, 0)), "empty"),
        ([[0, 1], [0, np.nan]], "row 1 has a NaN"),
        (np.array([[np.inf, 1]], np.float16), r"row 0 has a \+inf"),
        (["a"], "real numbers"),
    ],
)
def test_bad_logits_are_named(backend, bad, message):
    with pytest.raises(InputError, match=message):
        backend.run(bad)
    assert_works(backend)


@fixed_point
def test_limits_are_named(backend):
    with pytest.raises(InputError, match=r"16385 logits is too long: the limit is 16384"):
        backend.run(np.zeros(16_385))
    with pytest.raises(InputError, match="threshold must be at least 1e-05"):
        backend.run([0, 1], Config(threshold=1e-6))
    assert_works(backend)


def test_counters_add_up(backend):
    before = backend.counters()
    backend.run(logits(3, 10))
    backend.run(logits(7))
    after = backend.counters()
    assert (after.rows - before.rows, after.elements - before.elements, after.errors) == (4, 37, 0)


def test_threads_may_share_a_backend(backend):
    inputs = [logits(20, n) for n in range(30, 46)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(backend.run, inputs))
    for rows, result in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(result, backend.run(rows))


def test_a_closed_backend_says_so(backend):
    backend.close()
    with pytest.raises(DeviceError, match="closed"):
        backend.run([0])


BAD_OPTIONS = [
    ("fpga", {}, "unknown backend 'fpga'"),
    ("rtl", {"lanes": 3}, "lanes must be"),
    ("model", {"max_row": 20_000}, "max_row must be"),
    ("torch", {"lanes": 8}, "takes no option 'lanes'"),
]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [case for case in BAD_OPTIONS if case[0] in {"fpga", "model", *BACKENDS}],
)
def test_bad_options_are_named(name, options, message):
    with pytest.raises(InputError, match=message):
        qiattn.open_backend(name, **options)
