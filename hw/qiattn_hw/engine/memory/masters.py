"""The AXI3 masters: reads on two ports and writes on the first, all behind one guard."""

from typing import Any

from amaranth import C, Cat, Module, Mux, ResetInserter, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.data import StructLayout
from amaranth.lib.fifo import SyncFIFOBuffered
from amaranth.lib.wiring import In, Out, connect, flipped

from qiattn.engine.tiles import Fault
from qiattn_hw.bus.axi import HP_BITS, HP_READ, HP_WRITE
from qiattn_hw.engine import layouts
from qiattn_hw.engine.layouts import BEAT_BITS, BLOCK_ADDRESS_BITS, BLOCK_BEATS
from qiattn_hw.flow.checks import check
from qiattn_hw.flow.pipeline import delay_flag, flow, register
from qiattn_hw.flow.stage import offer, record, staged

PORTS = 2
#: Half a beat, as it comes from a port.
ARRIVAL = StructLayout({"data": HP_BITS, "last": 1})

_WITHIN_BITS = (BLOCK_BEATS - 1).bit_length()
# Open bursts on a channel are counted in this many bits, and stop when the top one is set.
_OPEN_BITS = 5
MOST_OPEN = 1 << _OPEN_BITS - 1
_PLACED = StructLayout(
    {
        "block": BLOCK_ADDRESS_BITS + 1,
        "within": _WITHIN_BITS,
        "beats": layouts.BURST["beats"].shape,
        "write": 1,
        "fault": layouts.FAULT_BITS,
    }
)


def is_in_cache(block: Any, cache: Any) -> Any:
    """For the proofs: the rule that the guard must keep, in its plainest form."""
    return (cache.base <= block) & (block < cache.base + cache.size)


def is_in_window(block: Any, window: Any) -> Any:
    """Likewise."""
    return (window.start <= block) & (block < window.stop)


class Guard(wiring.Component):
    """Passes a burst only if it lies in one block, in the cache and in the window.

    Members:
        cache, window: they must stand still while it holds a burst.
        bursts: as offsets in the cache.
        passed: the same, with their addresses.
        fault: why the oldest burst cannot pass, or 0. It blocks the others until a reset.
        empty: whether it holds none.
    """

    def __init__(self) -> None:
        super().__init__(
            {
                "cache": In(layouts.CACHE),
                "window": In(layouts.SPAN),
                "bursts": In(stream.Signature(layouts.BURST)),
                "passed": Out(stream.Signature(_PLACED)),
                "fault": Out(layouts.FAULT_BITS),
                "empty": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        burst = self.bursts.p
        within, block = burst.offset[:_WITHIN_BITS], burst.offset[_WITHIN_BITS:]
        misshapen = ~burst.beats.any() | (within + burst.beats > BLOCK_BEATS)
        fault = Mux(misshapen, Fault.BAD_HEADER, Mux(block >= self.cache.size, Fault.CACHE_FULL, 0))
        fields = {"within": within, "beats": burst.beats, "write": burst.write, "fault": fault}
        placed = staged(m, self.bursts, record(m, _PLACED, block=self.cache.base + block, **fields))

        address, verdict = placed.p.block, Signal(_PLACED)
        m.d.comb += verdict.eq(placed.p)
        outside = (address < self.window.start) | (address >= self.window.stop)
        with m.If(outside & ~placed.p.fault.any()):
            m.d.comb += verdict.fault.eq(Fault.OUTSIDE_WINDOW)
        judged = staged(m, placed, verdict)
        allowed = ~judged.p.fault.any()
        m.d.comb += [
            self.passed.valid.eq(judged.valid & allowed),
            self.passed.p.eq(judged.p),
            judged.ready.eq(self.passed.ready & allowed),
            self.fault.eq(Mux(judged.valid, judged.p.fault, 0)),
            self.empty.eq(~placed.valid & ~judged.valid),
        ]
        for name, stage in (("placed", placed), ("judged", judged)):
            held, is_clean = stage.p, stage.valid & ~stage.p.fault.any()
            fits = held.beats.any() & (held.within + held.beats <= BLOCK_BEATS)
            fits &= is_in_cache(held.block, self.cache)
            check(m, platform, ~is_clean | fits, f"a {name} burst is in one block of the cache")
        inside = is_in_window(judged.p.block, self.window)
        check(m, platform, ~self.passed.valid | inside, "a burst that passes is in the window")
        return m


class Masters(wiring.Component):
    """Reads go to the ports by turns, starting with the first after ``clear``.

    Members:
        cache, window: they must stand still until it is ``idle``.
        bursts: a write is given only once all its beats are in ``write_beats``, so that a burst
            that has been opened can always be finished.
        clear: drop all that has not reached a port. Hold it until ``idle``.
        reads, writes: the ports.
        arrivals: each port's data. The receiver must have room for all that it asked for.
        fault: not 0 if a burst was refused or failed. It shows before ``idle`` does.
        idle: for the last two cycles, no burst has been waiting or open.

    Attributes:
        open_reads, open_writes: the bursts that are on offer or unanswered.
        sending: the newest write has words left to send. The proofs compare these with the ports.
    """

    def __init__(self) -> None:
        self.open_reads = [Signal(_OPEN_BITS, name=f"open_reads{n}") for n in range(PORTS)]
        self.open_writes, self.sending = Signal(_OPEN_BITS), Signal()
        super().__init__(
            {
                "cache": In(layouts.CACHE),
                "window": In(layouts.SPAN),
                "bursts": In(stream.Signature(layouts.BURST)),
                "write_beats": In(stream.Signature(BEAT_BITS)),
                "clear": In(1),
                "reads": Out(HP_READ).array(PORTS),
                "writes": Out(HP_WRITE),
                "arrivals": Out(flow(ARRIVAL)).array(PORTS),
                "fault": Out(layouts.FAULT_BITS),
                "idle": Out(1, init=1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        guard = Guard()
        m.submodules.guard = ResetInserter(self.clear)(guard)
        connect(m, flipped(self.bursts), guard.bursts)
        m.d.comb += [guard.cache.eq(self.cache), guard.window.eq(self.window)]

        burst, going = guard.passed.p, guard.passed.valid & ~self.clear
        address = record(
            m,
            self.writes.aw.p.shape(),
            address=Cat(C(0, 4), burst.within, burst.block),
            length=Cat(1, burst.beats - 1),
        )
        turn, asked, busy, failed = Signal(), [], [], []
        for number, (port, arrival) in enumerate(zip(self.reads, self.arrivals, strict=True)):
            still_open = self.open_reads[number]
            wanted = going & ~burst.write & (turn == number) & ~still_open[-1]
            asked.append(offer(m, port.ar, address, wanted))
            m.d.comb += [
                arrival.valid.eq(delay_flag(m, port.r.valid)),
                arrival.p.data.eq(register(m, port.r.p.data, enable=port.r.valid)),
                arrival.p.last.eq(register(m, port.r.p.last, enable=port.r.valid)),
            ]
            m.d.sync += still_open.eq(still_open + asked[-1] - (arrival.valid & arrival.p.last))
            busy.append(still_open.any())
            failed.append(port.r.valid & port.r.p.response[1])
        m.d.sync += turn.eq((turn ^ Cat(asked).any()) & ~self.clear)

        wrote, is_writing = self._write(m, address, going & burst.write)
        failed.append(self.writes.b.valid & self.writes.b.p[1])
        m.d.comb += guard.passed.ready.eq(Cat(*asked, wrote).any())
        m.d.sync += self.fault.eq(Mux(Cat(failed).any(), Fault.BUS_ERROR, guard.fault))
        quiet = guard.empty & ~self.bursts.valid & ~Cat(*busy, is_writing).any()
        m.d.sync += self.idle.eq(quiet & ~delay_flag(m, ~quiet))
        check(m, platform, ~self.idle | guard.empty, "when idle, the guard holds no burst")
        return m

    def _write(self, m: Module, address: Any, wanted: Any) -> tuple[Any, Any]:
        """Gives whether the burst was taken, and whether any is open."""
        port, sending = self.writes, self.sending
        beats = SyncFIFOBuffered(width=BEAT_BITS, depth=2 * BLOCK_BEATS + 1)
        m.submodules.beats = ResetInserter(self.clear & ~sending)(beats)
        connect(m, flipped(self.write_beats), beats.w_stream)

        still_open, left = self.open_writes, Signal.like(address.length)
        taken = offer(m, port.aw, address, wanted & ~sending & ~still_open[-1])
        sent, upper_half = port.w.valid & port.w.ready, ~left[0]
        m.d.comb += [
            port.w.valid.eq(sending & beats.r_rdy),
            port.w.p.data.eq(beats.r_data.word_select(upper_half, HP_BITS)),
            port.w.p.last.eq(left == 0),
            beats.r_en.eq(sent & upper_half),
        ]
        m.d.sync += still_open.eq(still_open + taken - port.b.valid)
        with m.If(taken):
            m.d.sync += [sending.eq(1), left.eq(address.length)]
        with m.Elif(sent):
            m.d.sync += [sending.eq(~port.w.p.last), left.eq(left - 1)]
        return taken, still_open.any()
