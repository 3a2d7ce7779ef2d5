"""For a simulator with four states: no output of the engine is ever X after reset."""

import cocotb
from bench import TIMEOUT
from cocotb.triggers import ReadOnly
from engine_bench import EngineBench

from qiattn.engine.layout import BLOCK
from qiattn_hw.engine.engine import Engine
from qiattn_hw.engine.verilog import ports
from qiattn_sim import trials


async def watch(pin):
    while True:
        await ReadOnly()
        assert pin.value.is_resolvable, f"{pin._name} is {pin.value}"
        await pin.value_change


@cocotb.test(**TIMEOUT)
async def a_store_a_step_and_a_load(dut):
    # The bus models drive X on every payload until its first use.
    bench = await EngineBench.start(dut, gaps=0.1, stalls=0.1, window=None)
    for name in ports(Engine())[1]:
        cocotb.start_soon(watch(getattr(dut, name)))
    await bench.set_window(range(BLOCK, len(bench.memory) - BLOCK))
    played = bench.play(66, 64, group=2, level=50)
    await bench.run(*played.stores, *played.steps, trials.load(played.load, 0, 2 * BLOCK))
    assert (await bench.counters())["cycles"] > 0
