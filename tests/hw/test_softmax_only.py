"""The softmax-only core gives the whole core's bits at r = 0, sooner and in less area."""

import numpy as np
import pytest

from qiattn import Config, DeviceError, tile
from qiattn.diagnostics.stimulus import random_rows
from qiattn.geometry import LONGEST_ROW, Geometry
from qiattn.kinds import Job
from qiattn.latency import serial_cycles, tile_cycles
from qiattn.settings import quantise
from qiattn_hw.synth import estimate_core
from qiattn_sim.core import SimulatedCore
from qiattn_sim.package.vectors import reply_to

EIGHT = Geometry(lanes=8, softmax_only=True)
SOFTMAX = quantise(Config(iterations=0))


def exchange(lengths, seed, settings=SOFTMAX):
    lengths = np.asarray(lengths)
    rows = random_rows(np.random.default_rng(seed), lengths)
    return tile.pack(rows, lengths, settings, 8), reply_to(rows, lengths, settings, 8)


def cycles_of(core, lengths, seed=0):
    request, due = exchange(lengths, seed)
    began = core.cycle
    reply = core.exchange(Job(request, len(due), serial_cycles(lengths, 0, EIGHT)))
    np.testing.assert_array_equal(reply, due)
    return core.cycle - began


@pytest.mark.parametrize("length", [1, 9, 1024, LONGEST_ROW])
def test_one_rows_latency_is_exact(length):
    cycles = cycles_of(SimulatedCore(EIGHT), [length])
    assert cycles == tile_cycles([length], 0, EIGHT) == 3 * -(-length // 8) + 55


def test_random_tiles_equal_the_model_within_the_bound():
    core, rng = SimulatedCore(EIGHT), np.random.default_rng(0)
    for seed in range(80):
        lengths = rng.integers(
            1, rng.choice([8, 130, 1000, LONGEST_ROW]) + 1, rng.choice([2, 9, 70])
        )
        cycles = cycles_of(core, lengths, seed)
        assert cycles <= tile_cycles(lengths, 0, EIGHT) <= 1.1 * cycles


def test_rows_of_1024_keep_the_lanes_busy():
    assert 400 * 1024 / cycles_of(SimulatedCore(EIGHT), [1024] * 400) > 7.85


@pytest.mark.parametrize("length", [1, 8, 4000])
def test_a_receiver_that_stalls_loses_nothing(length):
    core, (request, due) = SimulatedCore(EIGHT), exchange([length] * 50, 1)
    core.send(request)
    core.run(20_000)
    core.receive(len(due))
    core.run(100_000)
    np.testing.assert_array_equal(core.received, due)


def test_a_tile_that_asks_for_steps_is_a_fault_and_the_next_is_served():
    core, (request, due) = SimulatedCore(EIGHT), exchange([20, 3], 2, quantise(Config.paper()))
    with pytest.raises(DeviceError, match="softmax-only"):
        tile.unpack(core.exchange(Job(request, len(due), 1000)), np.array([20, 3]), 8)
    cycles_of(core, [20, 3])


def test_eight_lanes_are_dense(tmp_path):
    build = estimate_core(EIGHT, tmp_path)
    assert 0.98 * 8 / build.luts * 1000 >= 3.0
    assert 1 < build.logic_ns <= 3.4
    assert build.dsps == 33
