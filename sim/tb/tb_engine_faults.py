"""Each fault is reported, leaves no burst open and other memory whole, and spoils no later tile."""

import cocotb
import numpy as np
from bench import TIMEOUT, with_fields
from engine_bench import MEMORY_BYTES, WHOLE, EngineBench

from qiattn import Config, tile
from qiattn.engine import formats as f
from qiattn.engine.layout import BEAT, BLOCK, Layout
from qiattn.engine.tiles import DESCRIPTOR, HEADER, LANES, Fault
from qiattn.registers import CONTROL
from qiattn.tile import HEADER_WORDS
from qiattn_sim import trials
from qiattn_sim.checker import ABORTS

KINDS = ["step", "store", "load"]
ROUGH = {"gaps": 0.1, "backpressure": 0.1, "stalls": 0.1, "latency": 30}


class FaultBench(EngineBench):
    """Attributes:
    work: a short valid trial of each kind, all in one cache.
    """

    @classmethod
    async def start(cls, dut, **options):
        bench = await super().start(dut, **options)
        played = bench.play(2, heads=2, configs=(Config.paper(iterations=1),))
        bench.work = {
            "step": played.steps[0],
            "store": trials.store(played.load, [0, 5 * BLOCK, 9 * BLOCK], BLOCK, bench.rng),
            "load": trials.load(played.load, 0, 12 * BLOCK),
        }
        bench._short = [
            trials.store(played.load, [BEAT], 2 * BEAT, bench.rng),
            trials.load(played.load, BLOCK, BLOCK),
        ]
        faults = {fault.name.lower(): 1 for fault in Fault if fault}
        await bench.write(bench.named_registers["IRQ_ENABLE"], **faults)
        return bench

    async def expect_fault(self, trial, request, fault):
        """Send a faulty form of the trial's request."""
        self.place(trial)
        self.send(request)
        assert await self.receive_fault(trial, fault)
        await self.expect_report("done", fault.name.lower())

    async def expect_report(self, *events):
        """The registers show these events and one error. Then they are cleared."""
        await self.wait(3)
        assert await self.events() == {*events}
        assert self.dut.irq.value == 1
        assert await self.lite.read_dword(self.counter_registers["errors"].offset) == 1
        await self.clear()

    async def clear(self):
        await self.lite.write_dword(self.named_registers["EVENTS"].offset, 0xFF)
        await self.write(CONTROL, clear_counters=1)
        assert self.dut.irq.value == 0

    async def check_recovered(self, with_step=True):
        """A step takes long, so the cases of a sweep are followed only by a write and a read."""
        for trial in [*[self.work["step"]] * with_step, *self._short]:
            await self.run(trial)
        await self.clear()

    async def sweep(self, trial, requests, fault):
        for request in requests:
            await self.expect_fault(trial, request, fault)
            await self.check_recovered(with_step=False)
        await self.check_recovered()


def changed(trial, fields, at, **wrong):
    """The trial's request with each of these values in turn."""
    pairs = ((name, value) for name, values in wrong.items() for value in values)
    return [with_fields(trial.request, fields, at, **{name: value}) for name, value in pairs]


@cocotb.test(**TIMEOUT)
async def bad_headers(dut):
    bench = await FaultBench.start(dut, gaps=0.1)
    step, store, load = (bench.work[kind] for kind in KINDS)
    requests = changed(
        step,
        HEADER,
        0,
        magic=[0x3C00],
        version=[2],
        kind=[0, 1, 5],
        lanes=[4],
        tokens=[0],
        capacity=[f.MOST_TOKENS + 1],
        width=[0, 65, 80, 192],
        group=[0, f.MOST_GROUP + 1],
        base=[step.header["base"] + BLOCK // 2],
        size=[step.header["size"] + BEAT],
        heads=[0],
    )
    requests += changed(store, HEADER, 0, writes=[0]) + changed(load, HEADER, 0, writes=[1])
    await bench.sweep(step._replace(after=step.before), requests, Fault.BAD_HEADER)


@cocotb.test(**TIMEOUT)
async def bad_descriptors(dut):
    bench = await FaultBench.start(dut, **ROUGH)
    store, load = bench.work["store"], bench.work["load"]
    second = HEADER_WORDS + LANES + BLOCK // 2
    # The last offset makes the write cross into the next block.
    wrong = {"beats": [0, 9, 16 + 8], "offset": [5 * BLOCK + 8, 5 * BLOCK + BEAT]}
    await bench.sweep(store, changed(store, DESCRIPTOR, second, **wrong), Fault.BAD_HEADER)
    wrong = {"beats": [0, 12], "offset": [1, BEAT]}
    await bench.sweep(load, changed(load, DESCRIPTOR, HEADER_WORDS, **wrong), Fault.BAD_HEADER)


@cocotb.test(**TIMEOUT)
@cocotb.parametrize(kind=KINDS)
async def early_tlast(dut, kind):
    bench = await FaultBench.start(dut, gaps=0.1, latency=30)
    trial = bench.work[kind]
    beats = len(trial.request) // LANES
    # The header, a descriptor, a write's middle and end, and each part of both heads' queries.
    cuts = {1, 2, 3, 4, 7, 11, *(beats - back for back in (1, 8, 9, 10, 17, 18))}
    requests = [trial.request[: cut * LANES] for cut in sorted(cuts) if 0 < cut < beats]
    await bench.sweep(trial, requests, Fault.EARLY_END)


@cocotb.test(**TIMEOUT)
@cocotb.parametrize(kind=KINDS)
async def missing_tlast(dut, kind):
    bench = await FaultBench.start(dut, latency=30)
    trial = bench.work[kind]
    # Only the first beat may be taken for a header, and the magic number alone does not make one.
    extra = np.concatenate([np.full(LANES, tile.MAGIC, np.uint16), bench.work["load"].request])
    await bench.sweep(trial, [np.concatenate([trial.request, extra])], Fault.MISSING_END)

    bench.place(trial)
    await bench.send_without_tlast(trial.request)
    assert await bench.receive_fault(trial, Fault.MISSING_END)
    await bench.expect_report("done", "missing_end")
    await bench.check_recovered(with_step=False)


@cocotb.test(**TIMEOUT)
async def missing_tlast_with_a_tile_behind(dut):
    bench = await FaultBench.start(dut)
    load = bench.work["load"]
    bench.place(load)
    bench.send(np.tile(load.request, 2))
    assert await bench.receive_fault(load, Fault.MISSING_END)
    await bench.expect(load)


@cocotb.test(**TIMEOUT)
async def a_full_cache(dut):
    bench = await FaultBench.start(dut, **ROUGH)
    step, store, load = (bench.work[kind] for kind in KINDS)
    size, capacity = step.header["size"], step.header["capacity"]
    for trial, requests in (
        (step, changed(step, HEADER, 0, tokens=[capacity + 1], size=[0, size // 2])),
        (store, changed(store, DESCRIPTOR, HEADER_WORDS, offset=[size, (1 << 32) - BLOCK])),
        (load, changed(load, DESCRIPTOR, HEADER_WORDS, offset=[size])),
    ):
        await bench.sweep(trial, requests, Fault.CACHE_FULL)


@cocotb.test(**TIMEOUT)
async def reads_that_run_past_the_cache(dut):
    bench = await FaultBench.start(dut, **ROUGH)
    step, load = trials.without_writes(bench.work["step"]), bench.work["load"]
    await bench.sweep(step, changed(step, HEADER, 0, size=[len(step.after) // 2]), Fault.CACHE_FULL)
    await bench.sweep(load, changed(load, HEADER, 0, size=[11 * BLOCK]), Fault.CACHE_FULL)


@cocotb.test(**TIMEOUT)
@cocotb.parametrize(kind=KINDS)
async def addresses_outside_the_window(dut, kind):
    bench = await FaultBench.start(dut, **ROUGH)
    trial = bench.work[kind]
    base, layout = trial.header["base"], Layout(64)
    last_head = layout.head_bytes(2) + layout.sure_bytes
    lowest, highest = {"step": (1, last_head // BLOCK), "store": (0, 9), "load": (0, 11)}[kind]
    tight = range(base + lowest * BLOCK, base + (highest + 1) * BLOCK)
    for window in (range(tight.start + BLOCK, tight.stop), range(tight.start, tight.stop - BLOCK)):
        await bench.set_window(window)
        await bench.expect_fault(trial, trial.request, Fault.OUTSIDE_WINDOW)
    await bench.set_window(tight)
    await bench.run(trial)


@cocotb.test(**TIMEOUT)
async def an_address_does_not_wrap_into_the_window(dut):
    bench = await FaultBench.start(dut, window=range(MEMORY_BYTES))
    store = bench.work["store"]
    request = with_fields(store.request, HEADER, base=(1 << 32) - BLOCK)
    request = with_fields(request, DESCRIPTOR, HEADER_WORDS, offset=2 * BLOCK)
    await bench.expect_fault(store, request, Fault.OUTSIDE_WINDOW)
    assert bench.bursts == 0


@cocotb.test(**TIMEOUT)
async def nothing_is_allowed_after_a_reset(dut):
    bench = await FaultBench.start(dut, window=None)
    for trial in bench.work.values():
        request = with_fields(trial.request, HEADER, base=0)
        await bench.expect_fault(trial, request, Fault.OUTSIDE_WINDOW)
    assert bench.bursts == 0
    await bench.set_window(WHOLE)
    await bench.check_recovered()


@cocotb.test(**TIMEOUT)
async def bus_errors(dut):
    bench = await FaultBench.start(dut, **ROUGH)
    step, store, load = (bench.work[kind] for kind in KINDS)
    values, last_word = Layout(64).sure_bytes, BLOCK - 8
    reading = trials.without_writes(step)
    for trial, offset in (
        (step, values),
        (store, 0),
        (store, 9 * BLOCK + last_word),
        (load, 0),
        (load, BLOCK + 8),
        (load, 11 * BLOCK + last_word),
        (reading, BLOCK),
        (reading, Layout(64).head_bytes(2) + values + last_word),
    ):
        bench.broken = {trial.header["base"] + offset}
        # The rest of a failed write still lands.
        after = trial.after.copy()
        after[offset : offset + 8] = trial.before[offset : offset + 8]
        await bench.expect_fault(trial._replace(after=after), trial.request, Fault.BUS_ERROR)
        bench.broken = set()
        await bench.check_recovered(with_step=trial is reading)


@cocotb.test(**TIMEOUT)
@cocotb.parametrize(kind=KINDS, how=ABORTS)
async def reset_or_discard_in_mid_tile(dut, kind, how):
    bench = await FaultBench.start(dut, latency=40)
    trial = bench.work[kind]
    # Each way of aborting has other moments, so that together they leave no long gap.
    span, count = (1400, 7) if kind == "step" else (90, 5)
    moments = 3 + (np.arange(count) + ABORTS.index(how) / len(ABORTS)) ** 2 * span / count**2
    cut = 0
    for moment in moments.astype(int).tolist():
        bench.place(trial)
        bench.sink.pause = how.receiver_stalls
        bench.send(trial.request)
        await bench.wait(moment)
        if how.sender_stops:
            bench.source.assert_reset()
        if how.discard:
            bench.sink.pause = True
            await bench.write(CONTROL, discard=1)
            await bench.wait_until_idle()
            bench.sink.assert_reset()
            bench.sink.clear()
            bench.check_partly_written(trial)
            bench.sink.pause = False
            was_cut, events = "aborted" in await bench.events(), ["aborted"]
        else:
            await bench.write(CONTROL, reset=1)
            await bench.wait(50 * how.receiver_stalls)
            bench.sink.pause = False
            was_cut, events = await bench.receive_fault(trial, Fault.ABORTED), ["aborted", "done"]
        if was_cut:
            await bench.expect_report(*events)
        cut += was_cut
        await bench.check_recovered(with_step=False)
    assert cut >= count - 2
    if kind == "step":
        await bench.check_recovered()


@cocotb.test(**TIMEOUT)
@cocotb.parametrize(command=["reset", "discard"])
async def a_command_as_a_tile_opens(dut, command):
    """The sender gives one beat and stops. A command that comes after that beat ends its tile."""
    bench = await FaultBench.start(dut)
    load, ended = bench.work["load"], 0
    bench.place(load)
    for lead in range(1, 7):
        writing = cocotb.start_soon(command_after(bench, lead, command))
        await bench.wait(3)
        await bench.send_without_tlast(load.request[:LANES])
        came_after = not dut.s_axi_bvalid.value and not writing.done()
        await writing
        if not came_after:
            await bench.write(CONTROL, **{command: 1})
        ended += came_after
        if command == "reset":
            assert await bench.receive_fault(load, Fault.ABORTED)
        await bench.wait_until_idle()
        await bench.check_recovered(with_step=False)
    assert 0 < ended < 6


async def command_after(bench, cycles, command):
    await bench.wait(cycles)
    await bench.write(CONTROL, **{command: 1})


@cocotb.test(**TIMEOUT)
async def a_reset_ends_the_tile_that_waits_as_well(dut):
    bench = await FaultBench.start(dut)
    load = bench.work["load"]
    bench.place(load)
    bench.send(load.request)
    bench.send(load.request)
    await bench.wait(30)
    bench.source.assert_reset()
    await bench.write(CONTROL, reset=1)
    for _ in range(2):
        assert await bench.receive_fault(load, Fault.ABORTED)
    await bench.check_recovered()
