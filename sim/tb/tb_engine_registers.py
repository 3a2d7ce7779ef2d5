"""The engine's AXI4-Lite: identity, the window, counters and the interrupt."""

import cocotb
from bench import TIMEOUT
from engine_bench import WHOLE, EngineBench

from qiattn.engine import registers
from qiattn.engine.layout import BEAT, BLOCK, Layout
from qiattn.registers import CONTROL, STATE
from qiattn_sim import trials

WINDOW = (registers.WINDOW_START, registers.WINDOW_STOP)


async def window(bench):
    return range(*[await bench.read(register) for register in WINDOW])


@cocotb.test(**TIMEOUT)
async def identity_and_reset_values(dut):
    bench = await EngineBench.start(dut)
    assert await bench.read(registers.ID) == registers.ENGINE_ID
    assert await bench.read(registers.VERSION) == registers.ENGINE_VERSION
    assert await window(bench) == WHOLE
    await bench.reset()
    assert [await bench.read(register) for register in WINDOW] == [0, 0]


@cocotb.test(**TIMEOUT)
async def the_window_ignores_writes_while_a_tile_is_in(dut):
    bench = await EngineBench.start(dut)
    running = cocotb.start_soon(bench.run(bench.play(1).steps[0]))
    await bench.wait(5)
    await bench.lite.write_dword(registers.WINDOW_START.offset, WHOLE.stop)
    await bench.lite.write_dword(registers.WINDOW_STOP.offset, 0)
    assert await bench.read(STATE) == {"busy": 1}
    await running
    assert await window(bench) == WHOLE
    await bench.set_window(range(BLOCK, 2 * BLOCK))
    assert await window(bench) == range(BLOCK, 2 * BLOCK)


@cocotb.test(**TIMEOUT)
async def counters_count_and_clear(dut):
    bench = await EngineBench.start(dut)
    step = bench.play(3, new=3).steps[0]
    bench.place(step)
    bench.send(step.request)
    cycles = 0
    while not (dut.m_axis_tvalid.value and dut.m_axis_tlast.value):
        await bench.wait(1)
        cycles += bool(cycles or dut.s_axis_tvalid.value)
    await bench.expect(step)
    await bench.wait(3)
    # The count begins once the first beat has passed the input register.
    assert await bench.counters() == {
        "cycles": cycles - 2,
        "bytes_read": Layout(64).bytes_read(3, 3, dense=False),
        "bytes_written": 3 * 3 * 64,
        "stalls": 0,
        "errors": 0,
    }
    await bench.write(CONTROL, clear_counters=1)
    assert await bench.counters() == dict.fromkeys(registers.COUNTERS, 0)

    bench.sink.pause = True
    bench.send(trials.store(step, [0], BEAT, bench.rng).request)
    stalls = 0
    while bench.sink.empty():
        await bench.wait(1)
        stalls += bool(dut.m_axis_tvalid.value and not dut.m_axis_tready.value)
        bench.sink.pause = stalls < 20
    assert (await bench.counters()).items() >= {"stalls": stalls, "bytes_written": BEAT}.items()


@cocotb.test(**TIMEOUT)
async def the_interrupt_follows_a_reply(dut):
    bench = await EngineBench.start(dut)
    await bench.write(bench.named_registers["IRQ_ENABLE"], done=1)
    assert dut.irq.value == 0
    await bench.run(trials.load(bench.play(1).load, 0, BLOCK))
    assert await bench.events() == {"done"}
    assert dut.irq.value == 1
    await bench.write(bench.named_registers["EVENTS"], done=1)
    await bench.wait(2)
    assert dut.irq.value == 0
