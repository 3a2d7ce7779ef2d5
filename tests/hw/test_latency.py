"""The latency formula against the RTL, and the throughput that the manual states."""

import numpy as np
import pytest

import qiattn
from qiattn import Config, InputError
from qiattn.diagnostics.stimulus import random_rows
from qiattn.geometry import LANE_COUNTS, LONGEST_ROW
from qiattn.latency import serial_cycles, tile_cycles


def simulate(backend, lengths, config):
    """The cycles that the core counts for one tile of rows of these lengths."""
    lengths = np.asarray(lengths)
    rows = random_rows(np.random.default_rng(0), lengths)
    rows[np.arange(len(lengths)), lengths - 1] = 0  # a trailing mask would not be sent
    before = backend.counters().cycles
    backend.run(rows, config)
    return backend.counters().cycles - before


def random_lengths(rng, longest):
    count = rng.choice([2, 9, 40, 200 if longest <= 1024 else 20])
    return [
        rng.integers(1, longest + 1, count),
        np.full(count, longest),
        np.where(rng.random(count) < rng.choice([0.03, 0.5]), longest, 1),
        np.linspace(1, longest, count).astype(int),
    ][rng.integers(4)]


@pytest.mark.parametrize("lanes", LANE_COUNTS)
def test_exact_for_one_row(lanes):
    backend = qiattn.open_backend("rtl", lanes=lanes)
    for length, steps in [(1, 0), (lanes + 1, 127), (1024, 5), (LONGEST_ROW, 8)]:
        cycles = simulate(backend, [length], Config.paper(iterations=steps))
        assert cycles == tile_cycles([length], steps, backend.geometry)
        assert cycles == serial_cycles([length], steps, backend.geometry)
        beats, tree = -(-length // lanes), lanes.bit_length() - 1
        assert cycles == 4 * beats + 8 * steps + 139 + 16 // lanes + lanes + 2 * tree


@pytest.mark.parametrize(
    ("lanes", "max_row"), [*((n, LONGEST_ROW) for n in LANE_COUNTS), (2, 1000)]
)
def test_no_tile_exceeds_the_bound_and_long_ones_are_near_it(lanes, max_row):
    backend = qiattn.open_backend("rtl", lanes=lanes, max_row=max_row)
    rng = np.random.default_rng(lanes)
    for _ in range(60):
        lengths = random_lengths(rng, int(rng.choice([8, 130, 256, 1000, max_row])))
        steps = int(rng.choice([0, 5, 8, 15, 16, 30, 127]))
        order = ["fixed", "reversed", "optimal"][rng.integers(3)]
        cycles = simulate(backend, lengths, Config(iterations=steps, order=order))
        bound = tile_cycles(lengths, steps, backend.geometry)
        assert cycles <= bound <= 1.1 * cycles
        assert cycles <= serial_cycles(lengths, steps, backend.geometry)


@pytest.mark.parametrize(
    ("lengths", "share"),
    [
        ([1024] * 1024, 0.987),
        ([5000] * 400, 0.99),
        ([LONGEST_ROW] * 200, 0.969),
        ([128] * 4096, 0.937),
        (range(1, 1025), 0.96),
    ],
    ids=["1024", "5000", "16384", "128", "causal"],
)
def test_share_of_eight_lanes(lengths, share):
    cycles = simulate(qiattn.open_backend("rtl"), lengths, Config.paper(iterations=8))
    assert sum(lengths) / cycles / 8 >= share


@pytest.mark.parametrize("lengths", [[], [0], [LONGEST_ROW + 1], [1.5], [[1]]])
def test_impossible_lengths_are_refused(lengths):
    with pytest.raises(InputError, match="length"):
        tile_cycles(lengths, 5)
