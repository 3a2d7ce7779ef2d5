"""The Verilated core through its backend: equality with the model, and exact cycle counts."""

import itertools

import numpy as np
import pytest

import qiattn
from qiattn import Config, DeviceError, tile
from qiattn.backends.tiled import Job
from qiattn.config import ORACLES, ORDERS
from qiattn.diagnostics.stimulus import random_config, random_rows
from qiattn.geometry import LANE_COUNTS, LONGEST_ROW

model = qiattn.open_backend("model")


def assert_equals_model(backend, rows, config):
    got, expected = backend.run_with_status(rows, config), model.run_with_status(rows, config)
    np.testing.assert_array_equal(got.probs.view(np.uint16), expected.probs.view(np.uint16))
    np.testing.assert_array_equal(got.steps, expected.steps)
    return got.steps


def share_of_lanes(lanes, lengths, iterations):
    rows = np.where(np.arange(max(lengths)) < np.array(lengths)[:, None], 0, -np.inf)
    with qiattn.open_backend("rtl", lanes=lanes) as backend:
        backend.run(rows.astype(np.float16), Config.paper(iterations=iterations))
        counters = backend.counters()
    assert counters.elements == sum(lengths)
    return counters.elements / counters.cycles / lanes


@pytest.mark.parametrize("lanes", LANE_COUNTS)
def test_every_order_and_oracle_at_the_edge_lengths(lanes):
    rng = np.random.default_rng(lanes)
    lengths = np.array([1, 2, max(lanes - 1, 1), lanes, lanes + 1, LONGEST_ROW - 1, LONGEST_ROW])
    backend = qiattn.open_backend("rtl", lanes=lanes)
    for order, oracle in itertools.product(ORDERS, ORACLES):
        rows = rng.normal(size=(len(lengths), LONGEST_ROW)).astype(np.float16)
        rows[:, 0] = 13
        rows[np.arange(LONGEST_ROW) >= lengths[:, None]] = -np.inf
        steps = assert_equals_model(backend, rows, Config(order=order, oracle=oracle, budget=0.5))
        assert steps[-1] != 0


@pytest.mark.parametrize(
    ("lanes", "max_row"), [*((n, LONGEST_ROW) for n in LANE_COUNTS), (2, 1000)]
)
def test_random_rows_and_settings(lanes, max_row):
    rng = np.random.default_rng(lanes)
    backend = qiattn.open_backend("rtl", lanes=lanes, max_row=max_row)
    for _ in range(100):
        longest = rng.choice([4, 40, 400, max_row], p=[0.3, 0.4, 0.27, 0.03])
        rows = random_rows(rng, rng.integers(1, longest + 1, 12 if longest > 1000 else 60))
        assert_equals_model(backend, rows, random_config(rng))


def test_the_largest_sums():
    rows = np.zeros((3, LONGEST_ROW), np.float16)
    rows[1, 0], rows[2, 1:] = -9, -0.01
    backend = qiattn.open_backend("rtl")
    for order, threshold in itertools.product(ORDERS, [0.5, 1]):
        config = Config(order=order, threshold=threshold, oracle="relative", iterations=127)
        assert_equals_model(backend, rows, config)


@pytest.mark.parametrize("lanes", [4, 8])
@pytest.mark.parametrize("iterations", range(9))
def test_rows_of_1024_fill_the_lanes(lanes, iterations):
    assert share_of_lanes(lanes, [1024] * 128, iterations) >= 0.95


def test_a_large_input_is_cut_into_tiles():
    rng = np.random.default_rng(0)
    backend = qiattn.open_backend("rtl")
    backend.tile_logits = 1000
    assert_equals_model(backend, random_rows(rng, rng.integers(1, 300, 50)), Config.paper())


def test_a_refused_tile_does_not_swallow_the_next():
    backend = qiattn.open_backend("rtl")
    (reply,) = backend.exchange([Job(np.zeros(8000, np.uint16), 16, 1000)])
    assert tile.STATUS.decode(int(reply[-8]))["fault"] == tile.Fault.BAD_HEADER
    assert_equals_model(backend, np.arange(9.0), Config.paper())


def test_a_core_that_is_left_waiting_times_out_and_recovers():
    backend = qiattn.open_backend("rtl")
    with pytest.raises(DeviceError, match="did not answer within its 100 cycles"):
        list(backend.exchange([Job(np.zeros(64, np.uint16), 16, 100)]))
    assert_equals_model(backend, np.arange(9.0), Config.paper())
