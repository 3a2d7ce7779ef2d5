"""The registers of :mod:`qiattn.registers`, on AXI4-Lite."""

from typing import Any

from amaranth import Module, Signal
from amaranth.lib import wiring
from amaranth.lib.data import StructLayout
from amaranth.lib.wiring import In, Out

from qiattn import registers as r
from qiattn.formats import COUNT_BITS
from qiattn.geometry import Geometry
from qiattn_hw.bus.axi import LITE, WORD_BITS
from qiattn_hw.flow.pipeline import delay_flag, register
from qiattn_hw.layouts import layout_of

_EVENTS = layout_of(r.EVENTS.fields, len(r.EVENTS.fields))
_COMMANDS = layout_of(r.CONTROL.fields, len(r.CONTROL.fields))
_INCREMENTS = StructLayout({name: COUNT_BITS if name == "elements" else 1 for name in r.COUNTERS})


class Control(wiring.Component):
    """An address with no register reads as 0 and ignores writes: an error would kill a Zynq task.

    Members:
        bus: AXI4-Lite.
        irq: high while an enabled event is set.
        commands: the bits of CONTROL, each high for a cycle when written.
        busy, events, increments: what the rest of the core has to report in this cycle.
    """

    def __init__(self, *, geometry: Geometry) -> None:
        self.geometry = geometry
        super().__init__(
            {
                "bus": In(LITE),
                "irq": Out(1),
                "commands": Out(_COMMANDS),
                "busy": In(1),
                "events": In(_EVENTS),
                "increments": In(_INCREMENTS),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        bus = self.bus

        # Both halves of a write are taken together, a cycle after both are offered.
        writing = Signal()
        m.d.sync += writing.eq(bus.aw.valid & bus.w.valid & ~writing & ~bus.b.valid)
        m.d.sync += bus.b.valid.eq(writing | (bus.b.valid & ~bus.b.ready))
        m.d.comb += [bus.aw.ready.eq(writing), bus.w.ready.eq(writing)]

        def written(target: r.Register) -> Any:
            # Every writable bit is in the low byte.
            return writing & bus.w.p.strobes[0] & (bus.aw.p[2:] == target.offset // 4)

        data = bus.w.p.data
        events, enabled = Signal(_EVENTS.size), Signal(_EVENTS.size)
        cleared = data & written(r.EVENTS).replicate(_EVENTS.size)
        m.d.sync += [
            events.eq(events & ~cleared | self.events.as_value()),
            self.irq.eq((events & enabled).any()),
            self.commands.eq(data & written(r.CONTROL).replicate(_COMMANDS.size)),
        ]
        with m.If(written(r.IRQ_ENABLE)):
            m.d.sync += enabled.eq(data)

        words = {
            r.ID.offset: r.CORE_ID,
            r.VERSION.offset: r.VERSION.fields.encode(**r.CORE_VERSION),
            r.GEOMETRY.offset: r.GEOMETRY.fields.encode(
                lanes=self.geometry.lanes, max_row=self.geometry.max_row
            ),
            r.STATE.offset: register(m, self.busy),
            r.EVENTS.offset: events,
            r.IRQ_ENABLE.offset: enabled,
        }
        for name, counter in r.COUNTERS.items():
            total = Signal(r.COUNTER_BITS, name=name)
            m.d.sync += total.eq(total + register(m, self.increments[name]))
            with m.If(self.commands.clear_counters):
                m.d.sync += total.eq(0)
            words |= {counter.offset: total[:WORD_BITS], counter.offset + 4: total[WORD_BITS:]}

        asked = bus.ar.valid & bus.ar.ready
        reading = delay_flag(m, asked)
        word = Signal(WORD_BITS)
        with m.Switch(register(m, bus.ar.p[2:])):
            for offset, value in words.items():
                with m.Case(offset // 4):
                    m.d.comb += word.eq(value)
            with m.Default():
                m.d.comb += word.eq(0)
        m.d.sync += bus.r.valid.eq(reading | (bus.r.valid & ~bus.r.ready))
        m.d.comb += [
            bus.ar.ready.eq(~reading & ~bus.r.valid),
            bus.r.p.eq(register(m, word, enable=reading)),
        ]
        return m
