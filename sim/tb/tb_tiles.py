"""Well-formed tiles: every bit of the reply equals the fixed-point model's."""

import itertools

import attrs
import cocotb
import numpy as np
from bench import TIMEOUT, Bench

from qiattn.config import ORACLES, ORDERS, Config
from qiattn.diagnostics.stimulus import random_config
from qiattn.geometry import LONGEST_ROW, ROWS_IN_FLIGHT


@cocotb.test(**TIMEOUT)
@cocotb.parametrize(gaps=[0, 0.3], backpressure=[0, 0.5])
async def every_order_and_oracle(dut, gaps, backpressure):
    bench = await Bench.start(dut, gaps, backpressure)
    lanes = bench.lanes
    lengths = [1, 2, max(lanes - 1, 1), lanes, lanes + 1, 3 * lanes, 9 * lanes + 2, 40]
    configs = [
        attrs.evolve(random_config(bench.rng), order=order, oracle=oracle)
        for order, oracle in itertools.product(ORDERS, ORACLES)
    ]
    await bench.check(*(bench.tile(bench.rng.permutation(lengths), config) for config in configs))


@cocotb.test(**TIMEOUT)
async def longest_row(dut):
    bench = await Bench.start(dut, gaps=0.05, backpressure=0.05)
    rows = bench.rng.normal(size=(2, LONGEST_ROW)).astype(np.float16)
    rows[:, 2] = 12
    rows[1, 3:] = -np.inf
    await bench.check(bench.tile([LONGEST_ROW, 3], Config.paper(), rows))


@cocotb.test(**TIMEOUT)
async def short_rows_queue_behind_a_long_one(dut):
    bench = await Bench.start(dut, backpressure=0.2)
    await bench.check(bench.tile([200 * bench.lanes] + [2] * 3 * ROWS_IN_FLIGHT))


@cocotb.test(**TIMEOUT)
async def quick_tiles_do_not_overtake_slow_ones(dut):
    bench = await Bench.start(dut)
    shapes = [(127, 11), (0, 1), (40, 3), (1, 2), (16, 20), (2, 1)] + [(3, 1)] * 40
    await bench.check(*(bench.tile([5] * rows, Config.paper(iterations=r)) for r, rows in shapes))
