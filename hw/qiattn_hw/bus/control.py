"""A map of registers, on AXI4-Lite."""

from typing import Any

from amaranth import Module, Signal
from amaranth.lib import wiring
from amaranth.lib.data import StructLayout
from amaranth.lib.wiring import In, Out

from qiattn import registers as r
from qiattn_hw.bus.axi import LITE, WORD_BITS
from qiattn_hw.flow.pipeline import delay_flag, register
from qiattn_hw.layouts import layout_of

_COMMANDS = layout_of(r.CONTROL.fields, len(r.CONTROL.fields))


class Control(wiring.Component):
    """An address with no register reads as 0 and ignores writes: an error would kill a Zynq task.

    Members:
        bus: AXI4-Lite.
        irq: high while an enabled event is set.
        commands: the bits of CONTROL, each high for a cycle when written.
        settings: the words that software has set.
        busy, events, increments: what the other blocks have to report in this cycle.
    """

    def __init__(self, *, registers: r.RegisterMap) -> None:
        self.registers = registers
        increments = {name: registers.increment_bits.get(name, 1) for name in registers.counters}
        super().__init__(
            {
                "bus": In(LITE),
                "irq": Out(1),
                "commands": Out(_COMMANDS),
                "settings": Out(StructLayout(dict.fromkeys(registers.settings, WORD_BITS))),
                "busy": In(1),
                "events": In(layout_of(registers.events, len(registers.events))),
                "increments": In(StructLayout(increments)),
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

        def written(target: r.Register, byte: int = 0) -> Any:
            return writing & bus.w.p.strobes[byte] & (bus.aw.p[2:] == target.offset // 4)

        # Commands and events are all in the low byte.
        data, event_bits = bus.w.p.data, len(self.registers.events)
        events, enabled = Signal(event_bits), Signal(event_bits)
        cleared = data & written(r.EVENTS).replicate(event_bits)
        m.d.sync += [
            events.eq(events & ~cleared | self.events.as_value()),
            self.irq.eq((events & enabled).any()),
            self.commands.eq(data & written(r.CONTROL).replicate(_COMMANDS.size)),
        ]
        with m.If(written(r.IRQ_ENABLE)):
            m.d.sync += enabled.eq(data)

        words: dict[int, Any] = {
            **{each.offset: value for each, value in self.registers.constants.values()},
            r.STATE.offset: register(m, self.busy),
            r.EVENTS.offset: events,
            r.IRQ_ENABLE.offset: enabled,
        }
        for name, setting in self.registers.settings.items():
            words[setting.offset] = self.settings[name]
            for byte in range(WORD_BITS // 8):
                with m.If(written(setting, byte) & ~self.busy):
                    m.d.sync += (
                        self.settings[name].word_select(byte, 8).eq(data.word_select(byte, 8))
                    )
        for name, counter in self.registers.counters.items():
            total = Signal(r.COUNTER_BITS, name=name)
            # This has a reset too, so that nothing from before a reset is counted after it.
            increment = Signal.like(self.increments[name])
            m.d.sync += [increment.eq(self.increments[name]), total.eq(total + increment)]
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
