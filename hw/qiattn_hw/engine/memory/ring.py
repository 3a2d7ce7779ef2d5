"""Holds what has been read until it is used. Each burst has a slot, reserved before it is asked."""

from amaranth import Cat, Module, Mux, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from qiattn_hw.engine import layouts
from qiattn_hw.engine.layouts import BEAT_BITS, BLOCK_BEATS, BURST_COUNT_BITS, RING_SLOTS, Kind
from qiattn_hw.engine.memory.masters import ARRIVAL, PORTS
from qiattn_hw.flow.memory import ram
from qiattn_hw.flow.pipeline import count, delay_flag, flow, register
from qiattn_hw.flow.stage import offer, record

_WITHIN_BITS = (BLOCK_BEATS - 1).bit_length()


class Ring(wiring.Component):
    """Cuts records into bursts, and says when each record is whole. Their order is kept.

    Members:
        reads: the records to read. Each burst of a load counts as a record.
        bursts, arrivals: to and from the masters.
        records: those that have arrived.
        address: a slot times 8, plus a beat in it. A record's beats are consecutive.
        beat: what is there, ``LATENCY`` cycles later.
        freed: the count of bursts that are no longer needed.
    """

    LATENCY = 2

    def __init__(self) -> None:
        super().__init__(
            {
                "reads": In(stream.Signature(layouts.READ)),
                "bursts": Out(stream.Signature(layouts.BURST)),
                "arrivals": In(flow(ARRIVAL)).array(PORTS),
                "records": Out(stream.Signature(layouts.RECORD)),
                "address": In(range(RING_SLOTS * BLOCK_BEATS)),
                "beat": Out(BEAT_BITS),
                "freed": In(BURST_COUNT_BITS),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        read, cutting = Signal(layouts.READ, reset_less=True), Signal()
        offset, beats = read.extent.offset, read.extent.beats
        is_last, has_room = Signal(reset_less=True), Signal()
        burst = record(m, layouts.BURST, offset=offset, beats=Mux(is_last, beats, BLOCK_BEATS))
        sent = offer(m, self.bursts, burst, cutting & has_room)
        asked = count(m, sent, BURST_COUNT_BITS)
        # This is a cycle late, which is safe because no burst follows another at once.
        m.d.sync += has_room.eq(asked != self.freed ^ RING_SLOTS)
        m.d.comb += self.reads.ready.eq(~cutting)
        with m.If(~cutting):
            m.d.sync += [
                cutting.eq(self.reads.valid),
                read.eq(self.reads.p),
                is_last.eq(self.reads.p.extent.beats <= BLOCK_BEATS),
            ]
        with m.Elif(sent):
            m.d.sync += [
                cutting.eq(~is_last),
                offset.eq(offset + BLOCK_BEATS),
                beats.eq(beats - BLOCK_BEATS),
                is_last.eq(beats <= 2 * BLOCK_BEATS),
            ]

        is_copy, seen = read.kind == Kind.COPY, Signal(BURST_COUNT_BITS)
        token = Mux(is_copy, is_last, read.token.as_value())
        tag = record(m, layouts.TAG, kind=read.kind, token=token, ends_record=is_last | is_copy)
        tag = ram(m, tag, depth=RING_SLOTS, style="block", write=sent, write_at=asked, read_at=seen)

        port, slot = self.address[_WITHIN_BITS], self.address[_WITHIN_BITS + 1 :]
        words, counts = [], []
        for arrival in self.arrivals:
            counts.append(count(m, arrival.valid & arrival.p.last, BURST_COUNT_BITS - 1))
            place = Signal(_WITHIN_BITS + 1)
            with m.If(arrival.valid):
                m.d.sync += place.eq(Mux(arrival.p.last, 0, place + 1))
            halves = [
                ram(
                    m,
                    arrival.p.data,
                    depth=RING_SLOTS // PORTS * BLOCK_BEATS,
                    style="block",
                    write=arrival.valid & (place[0] == half),
                    write_at=Cat(place[1:], counts[-1]),
                    read_at=Cat(self.address[:_WITHIN_BITS], slot),
                )
                for half in (0, 1)
            ]
            words.append(Cat(halves))
        m.d.comb += self.beat.eq(register(m, Mux(register(m, port), words[1], words[0])))

        # The tag and this flag both follow ``seen`` by a cycle.
        passing = Signal()
        arrived = delay_flag(m, (Mux(seen[0], counts[1], counts[0]) != seen[1:]) & ~passing)
        m.d.comb += passing.eq(arrived & ~self.records.valid)
        m.d.sync += seen.eq(seen + passing)
        whole = record(m, layouts.RECORD, kind=tag.kind, token=tag.token, stop=seen + 1)
        offer(m, self.records, whole, arrived & tag.ends_record)
        return m
