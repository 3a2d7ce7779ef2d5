"""All that works on a step or a load. It is reset between tiles."""

from typing import Any

from amaranth import Module, Mux
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out, connect, flipped

from qiattn.engine import formats as f
from qiattn.formats import LOGIT_FRAC
from qiattn_hw.arithmetic.binary16 import HalfToFixed
from qiattn_hw.engine import layouts
from qiattn_hw.engine.amplifier import Amplifier
from qiattn_hw.engine.intake import WORK
from qiattn_hw.engine.layouts import BEAT_BITS, GROUPS, SLICES, Kind, is_kind
from qiattn_hw.engine.memory.masters import ARRIVAL, PORTS
from qiattn_hw.engine.memory.planner import Planner
from qiattn_hw.engine.memory.ring import Ring
from qiattn_hw.engine.phases import Phases
from qiattn_hw.engine.scanner import Scanner
from qiattn_hw.engine.sequencer import Sequencer
from qiattn_hw.engine.slice.slice import Slice
from qiattn_hw.engine.unloader import Unloader
from qiattn_hw.engine.unpack import Unpack
from qiattn_hw.flow.pipeline import delay, delay_flag, flow, register
from qiattn_hw.flow.stage import offer, record
from qiattn_hw.flow.timeline import Moment, Timeline, drive

# A weighing's last scan may come this long after its run began.
_OPERATIONS_WAIT = GROUPS - 1 + Scanner.LATENCY + Slice.WEIGHT_LEAD - Unpack.LATENCY


class Datapath(wiring.Component):
    """Members:
    work: from the intake.
    bursts, arrivals: to and from the masters.
    room, claim, beats: the reply. Up to ``CLAIMS_PAST_ROOM`` claims follow a fall of ``room``.
    finished: all of the reply's beats have been given.
    """

    CLAIMS_PAST_ROOM = layouts.BLOCK_BEATS + 2

    def __init__(self) -> None:
        super().__init__(
            {
                "work": In(WORK),
                "bursts": Out(stream.Signature(layouts.BURST)),
                "arrivals": In(flow(ARRIVAL)).array(PORTS),
                "room": In(1),
                "claim": Out(1),
                "beats": Out(flow(BEAT_BITS)),
                "finished": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.planner = planner = Planner()
        m.submodules.ring = ring = Ring()
        m.submodules.sequencer = sequencer = Sequencer(wait=_OPERATIONS_WAIT)
        m.submodules.unpack = unpack = Unpack()
        m.submodules.phases = phases = Phases()
        m.submodules.scanner = scanner = Scanner()
        m.submodules.amplifier = amplifier = Amplifier()
        m.submodules.unloader = unloader = Unloader()
        work = self.work
        for block in (planner, sequencer, phases, scanner, amplifier, unloader):
            m.d.comb += block.step.eq(work.step)

        load = record(m, layouts.READ, extent=work.load.p, kind=Kind.COPY)
        read = Mux(work.load.valid, load.as_value(), planner.reads.p.as_value())
        offer(m, ring.reads, read, work.load.valid | planner.reads.valid)
        m.d.comb += planner.reads.ready.eq(~ring.reads.valid)
        connect(m, ring.bursts, flipped(self.bursts))
        for outer, inner in zip(self.arrivals, ring.arrivals, strict=True):
            connect(m, flipped(outer), inner)
        connect(m, ring.records, sequencer.records)
        connect(m, sequencer.operations, unpack.operations)
        connect(m, sequencer.weighings, scanner.weighings)
        connect(m, phases.passes, scanner.passes)
        connect(m, scanner.fetched, planner.fetched)
        connect(m, flipped(work.settings), amplifier.settings)
        operations, given = Timeline(m, sequencer.operations), work.settings
        drive(m, phases.operations, operations[Unpack.LATENCY])
        m.d.comb += [
            planner.start.eq(work.start),
            ring.address.eq(sequencer.address),
            ring.freed.eq(sequencer.freed),
            sequencer.keys_open.eq(phases.keys_open),
            sequencer.values_open.eq(phases.values_open),
            sequencer.reply_room.eq(self.room),
            unpack.beat.eq(ring.beat),
            unpack.tops.keys.eq(register(m, given.p.settings.key_top, enable=given.valid)),
            unpack.tops.values.eq(register(m, given.p.settings.value_top, enable=given.valid)),
            work.wants_queries.eq(phases.wants_queries),
            phases.loaded.eq(work.loaded),
            phases.keys_done.eq(delay_flag(m, sequencer.keys_done, Unpack.LATENCY)),
            phases.amplified.eq(amplifier.done),
            phases.unloaded.eq(unloader.done),
            scanner.settled.eq(phases.settled),
            unloader.start.eq(phases.unload),
            unloader.room.eq(self.room),
            unloader.fetched_count.eq(scanner.fetched_count),
        ]

        queries = _queries(m, work.halves)
        codes = delay(m, ring.beat, Unpack.LATENCY - Ring.LATENCY + Slice.CODES_DELAY)
        for number in range(SLICES):
            m.submodules[f"slice{number}"] = slice_ = Slice(number=number)
            drive(m, slice_.settings, given)
            drive(m, slice_.queries, queries)
            drive(m, slice_.amplified, amplifier.amplified)
            drive(m, slice_.operations, operations[Unpack.LATENCY])
            drive(m, slice_.scans, scanner.scans)
            connect(m, slice_.marks, amplifier.marks[number])
            m.d.comb += [
                slice_.fetch_gap.eq(work.step.fetch_gap),
                slice_.data.eq(unpack.data),
                slice_.codes.eq(codes),
                slice_.peek.eq(unloader.peek),
                scanner.wanted[number].eq(slice_.wanted),
                unloader.outputs[number].eq(slice_.outputs),
                unloader.results[number].eq(slice_.result),
            ]

        read_out = operations[Ring.LATENCY]
        is_copy = is_kind(read_out, Kind.COPY)
        beat = Mux(is_copy, ring.beat, unloader.beats.p)
        drive(m, self.beats, Timeline(m, Moment(is_copy | unloader.beats.valid, beat))[1])
        loaded = is_copy & read_out.p.last & read_out.p.token.lane[0]
        m.d.comb += [
            self.claim.eq(sequencer.copying | unloader.claim),
            self.finished.eq(delay_flag(m, loaded | phases.finished)),
        ]
        return m


def _queries(m: Module, halves: Any) -> Moment:
    """:func:`qiattn.engine.arithmetic.query`."""
    valid, given = Timeline(m, halves)[HalfToFixed.LATENCY]
    query = record(m, layouts.QUERY, head=given.head, part=given.part, half=given.half)
    for number, (half, channel) in enumerate(zip(halves.p.channels, query.channels, strict=True)):
        m.submodules[f"query{number}"] = convert = HalfToFixed()
        m.d.comb += convert.half.eq(half)
        m.d.comb += channel.eq(convert.ones_complement[LOGIT_FRAC - f.QUERY_FRAC :])
    return Moment(valid, query)
