"""Running one block of the gateware in Amaranth's simulator."""

import numpy as np
import pytest
from amaranth import Value
from amaranth.sim import Simulator


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def run_bench():
    def run_bench(design, bench):
        """Clock the design until the testbench returns."""
        simulator = Simulator(design)
        simulator.add_clock(1e-8)
        simulator.add_testbench(bench)
        simulator.run()

    return run_bench


@pytest.fixture
def stream(run_bench):
    def stream(design, inputs, outputs, latency):
        """Present one value of each (port, values) pair a cycle; give the outputs, realigned."""
        ports = [Value.cast(port) for port, _ in inputs]
        columns = [np.asarray(values).tolist() + [0] * latency for _, values in inputs]
        seen = []

        async def bench(ctx):
            for values in zip(*columns, strict=True):
                for port, value in zip(ports, values, strict=True):
                    ctx.set(port, value)
                seen.append((await ctx.tick().sample(*outputs))[2:])

        run_bench(design, bench)
        return np.array(seen[latency:]).T

    return stream
