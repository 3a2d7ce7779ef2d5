"""AXI4-Lite: identity, counters, events and the interrupt."""

import cocotb
from bench import TIMEOUT, Bench, pauses

from qiattn import Config, registers
from qiattn.geometry import LONGEST_ROW, Geometry
from qiattn.latency import tile_cycles


@cocotb.test(**TIMEOUT)
async def identity_under_bus_stalls(dut):
    bench = await Bench.start(dut)
    write, read = bench.lite.write_if, bench.lite.read_if
    for channel in (
        write.aw_channel,
        write.w_channel,
        write.b_channel,
        read.ar_channel,
        read.r_channel,
    ):
        channel.set_pause_generator(pauses(0.6))
    for done in (1, 0) * 5:
        assert await bench.read(registers.ID) == registers.CORE_ID
        assert await bench.read(registers.VERSION) == registers.CORE_VERSION
        assert await bench.read(registers.GEOMETRY) == {
            "lanes": bench.lanes,
            "max_row": LONGEST_ROW,
            "softmax_only": 0,
        }
        await bench.write(registers.IRQ_ENABLE, done=done)
        assert (await bench.read(registers.IRQ_ENABLE))["done"] == done


@cocotb.test(**TIMEOUT)
async def other_addresses_and_bytes_change_nothing(dut):
    bench = await Bench.start(dut)
    await bench.write(registers.IRQ_ENABLE, done=1)
    await bench.lite.write(registers.IRQ_ENABLE.offset + 1, b"\0")
    await bench.lite.write_dword(registers.IRQ_ENABLE.offset + 0x80, 0)
    assert await bench.lite.read_dword(registers.IRQ_ENABLE.offset) == 1
    assert await bench.lite.read_dword(0x80) == 0


@cocotb.test(**TIMEOUT)
async def counters_count_and_clear(dut):
    bench = await Bench.start(dut)
    await bench.check(bench.tile([100], Config.paper()))
    cycles = tile_cycles([100], 5, Geometry(lanes=bench.lanes))
    counted = {"cycles": cycles, "rows": 1, "elements": 100, "stalls": 0, "errors": 0}
    assert await bench.counters() == counted
    await bench.check(bench.tile([7, 1, 30]))
    assert (await bench.counters()).items() >= {"rows": 4, "elements": 138}.items()
    await bench.write(registers.CONTROL, clear_counters=1)
    assert await bench.counters() == dict.fromkeys(counted, 0)


@cocotb.test(**TIMEOUT)
async def the_interrupt_follows_enabled_events(dut):
    bench = await Bench.start(dut)
    work = bench.tile([20])
    bench.send(work.request)
    assert await bench.read(registers.STATE) == {"busy": 1}
    assert await bench.events() == set()
    await bench.expect(work)
    assert await bench.events() == {"done"}
    assert await bench.read(registers.STATE) == {"busy": 0}

    for register, fields, level in (
        (registers.IRQ_ENABLE, {"aborted": 1}, 0),
        (registers.IRQ_ENABLE, {"done": 1}, 1),
        (registers.EVENTS, {"aborted": 1}, 1),
        (registers.EVENTS, {"done": 1}, 0),
    ):
        await bench.write(register, **fields)
        await bench.wait(2)
        assert dut.irq.value == level
