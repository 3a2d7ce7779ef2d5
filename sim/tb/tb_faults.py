"""Each fault is reported, ends its reply, and leaves the next tile bit-exact."""

import cocotb
import numpy as np
from bench import TIMEOUT, Bench, with_fields

from qiattn import Config, registers, tile
from qiattn.geometry import LONGEST_ROW
from qiattn.tile import HEADER_WORDS, Fault

LENGTHS = [5, 37, 18]


async def expect_fault(bench, request, fault, whole_words=()):
    """Send a faulty request with a good one right behind it."""
    following = bench.tile(LENGTHS)
    bench.send(request)
    bench.send(following.request)
    reply = await bench.receive()
    assert bench.fault_of(reply) == fault
    np.testing.assert_array_equal(reply[: len(whole_words)], whole_words)
    await bench.expect(following)
    assert await bench.events() == {"done", fault.name.lower()}


def first_row_words(bench):
    return tile.reply_words(np.array(LENGTHS[:1]), bench.lanes)


@cocotb.test(**TIMEOUT)
async def early_tlast_on_any_beat(dut):
    bench = await Bench.start(dut, gaps=0.2, backpressure=0.2)
    lanes = bench.lanes
    work = bench.tile([2 * lanes, lanes + 1], Config())
    cuts = range(lanes, len(work.request), lanes)
    for words in cuts:
        await expect_fault(bench, work.request[:words], Fault.EARLY_END)
    assert (await bench.counters())["errors"] == len(cuts)


@cocotb.test(**TIMEOUT)
@cocotb.parametrize(extra_beats=[1, 2, 40])
async def late_tlast(dut, extra_beats):
    bench = await Bench.start(dut, gaps=0.2)
    work = bench.tile(LENGTHS)
    extra = np.full(extra_beats * bench.lanes, tile.MAGIC, np.uint16)
    extra[0] = 0  # only the first beat may be taken for a header
    request = np.concatenate([work.request, extra])
    await expect_fault(bench, request, Fault.MISSING_END, work.reply[: -bench.lanes])


@cocotb.test(**TIMEOUT)
async def missing_tlast_with_a_tile_behind(dut):
    bench = await Bench.start(dut)
    first, second = bench.tile(LENGTHS), bench.tile(LENGTHS)
    bench.send(np.concatenate([first.request, second.request]))
    assert bench.fault_of(await bench.receive()) == Fault.MISSING_END
    await bench.expect(second)


@cocotb.test(**TIMEOUT)
async def missing_tlast_then_silence(dut):
    bench = await Bench.start(dut)
    await bench.send_without_tlast(bench.tile(LENGTHS).request)
    assert bench.fault_of(await bench.receive()) == Fault.MISSING_END
    await bench.check(bench.tile(LENGTHS))


@cocotb.test(**TIMEOUT)
async def bad_headers(dut):
    bench = await Bench.start(dut, gaps=0.2, backpressure=0.2)
    wrong = {"magic": 0x3C00, "version": 2, "kind": 2, "rows": 0, "lanes": 3, "rule": 3}
    for name, value in wrong.items():
        request = with_fields(bench.tile(LENGTHS).request, tile.HEADER, **{name: value})
        await expect_fault(bench, request, Fault.BAD_HEADER)


@cocotb.test(**TIMEOUT)
@cocotb.parametrize(length=[0, LONGEST_ROW + 1, 0xFFFF])
async def bad_length(dut, length):
    bench = await Bench.start(dut, backpressure=0.2)
    work = bench.tile(LENGTHS)
    work.request[HEADER_WORDS + first_row_words(bench)] = length
    await expect_fault(bench, work.request, Fault.BAD_LENGTH, work.reply[: first_row_words(bench)])


@cocotb.test(**TIMEOUT)
async def nan_and_infinity_spoil_only_their_rows(dut):
    bench = await Bench.start(dut, gaps=0.2)
    patterns = [0x7C00, 0x7C01, 0x7E00, 0xFC01, 0xFFFF]
    length = 2 * bench.lanes + 1
    rows = bench.rng.normal(size=(2 * len(patterns), length)).astype(np.float16)
    for row, pattern in enumerate(patterns):
        rows.view(np.uint16)[2 * row, row * (length - 1) // 4] = pattern
    await bench.check(bench.tile([length] * len(rows), rows=rows), bench.tile(LENGTHS))
    assert await bench.events() == {"done", "bad_logit"}
    assert (await bench.counters())["errors"] == len(patterns)


@cocotb.test(**TIMEOUT)
@cocotb.parametrize(backpressure=[0, 0.8])
async def soft_reset_at_any_moment(dut, backpressure):
    bench = await Bench.start(dut, backpressure=backpressure)
    lanes, aborted = bench.lanes, 0
    for moment in [*range(1, 24, 2), *range(30, 400, 31)]:
        sizes = ([9 * lanes] * 2, [1], [30 * lanes] * 4)
        tiles = [bench.tile(lengths, Config.paper()) for lengths in sizes]
        for each in tiles:
            bench.send(each.request)
        await bench.wait(moment)
        await bench.write(registers.CONTROL, reset=1)
        for each in tiles:
            reply = await bench.receive()
            if bench.fault_of(reply) == Fault.ABORTED:
                aborted += 1
                np.testing.assert_array_equal(reply[:-lanes], each.reply[: len(reply) - lanes])
            else:
                np.testing.assert_array_equal(reply, each.reply)
        await bench.check(bench.tile([3, 11], Config()))
    assert aborted >= 24
    assert (await bench.counters())["errors"] == aborted
    assert await bench.events() == {"done", "aborted"}


@cocotb.test(**TIMEOUT)
@cocotb.parametrize(hard=[False, True])
async def reset_of_core_and_both_ends(dut, hard):
    bench = await Bench.start(dut)
    bench.sink.pause = True
    bench.send(bench.tile([40 * bench.lanes] * 40, Config()).request)
    await bench.wait(600)
    assert dut.m_axis_tvalid.value == 1
    if hard:
        await bench.reset()
    else:
        bench.source.assert_reset()
        await bench.write(registers.CONTROL, discard=1)
    assert await bench.read(registers.STATE) == {"busy": 0}
    bench.sink.pause = False
    await bench.check(bench.tile(LENGTHS))


@cocotb.test(**TIMEOUT)
async def a_sink_that_stalls_until_everything_is_full(dut):
    bench = await Bench.start(dut)
    bench.sink.pause = True
    tiles = [bench.tile([7, 20 * bench.lanes] * 10, Config()) for _ in range(3)]
    for each in tiles:
        bench.send(each.request)
    await bench.wait(3000)
    assert dut.s_axis_tready.value == 0
    assert (await bench.counters())["stalls"] > 2500
    bench.sink.pause = False
    await bench.expect(*tiles)
