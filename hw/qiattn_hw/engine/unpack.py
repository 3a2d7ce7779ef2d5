"""Bytes from the cache, as numbers in one format. All slices use the same ones."""

from amaranth import C, Cat, Module, Mux, Signal, signed
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from qiattn.engine import formats as f
from qiattn_hw.arithmetic.multiply import MULTIPLY_LATENCY, multiply_add
from qiattn_hw.engine import layouts
from qiattn_hw.engine.layouts import BEAT_BITS, BLOCK_BEATS, CHANNELS, PAGES, Kind, is_kind
from qiattn_hw.engine.memory.ring import Ring
from qiattn_hw.flow.memory import ram
from qiattn_hw.flow.pipeline import flow, register
from qiattn_hw.flow.timeline import Timeline


class Unpack(wiring.Component):
    """:func:`qiattn.engine.arithmetic.unpack`. It keeps every page's steps, to scale its keys by.

    For a beat of codes, the data are that channel's cell width and fifteen zeros.

    Members:
        tops: the head's.
        operations: what each beat is.
        beat: ``Ring.LATENCY`` cycles after its operation.
        data: ``LATENCY`` cycles after the operation.
    """

    LATENCY = Ring.LATENCY + 2 + MULTIPLY_LATENCY

    def __init__(self) -> None:
        super().__init__(
            {
                "tops": In(layouts.TOPS),
                "operations": In(flow(layouts.OPERATION)),
                "beat": In(BEAT_BITS),
                "data": Out(layouts.DATA),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        line = Timeline(m, self.operations)
        asked, now, later = line[Ring.LATENCY - 2], line[Ring.LATENCY], line[Ring.LATENCY + 1]
        steps = ram(
            m,
            self.beat,
            depth=PAGES * BLOCK_BEATS,
            style="block",
            write=is_kind(now, Kind.STEPS),
            write_at=Cat(now.p.part, now.p.token.page),
            read_at=Cat(asked.p.part, asked.p.token.page),
        )
        steps = register(m, steps)
        is_key, is_codes, is_value = (
            register(m, line[Ring.LATENCY - 1].p.kind.matches(*kinds))
            for kinds in ([Kind.KEY], [Kind.CODES], [Kind.VALUE, Kind.MEAN])
        )
        own_scale = Cat(self.beat[8 * place] for place in range(8))
        top = register(m, Mux(is_value, self.tops.values, self.tops.keys))

        for channel in range(CHANNELS):
            scale = register(
                m,
                Mux(is_key | is_codes, steps.word_select(channel, 8), own_scale),
                enable=is_key | is_codes | now.p.first,
            )
            shift = register(m, (top - scale[f.SCALE_MANTISSA_BITS :])[: f.SCALE_EXPONENT_BITS])
            mantissa = register(m, scale[: f.SCALE_MANTISSA_BITS])
            multiplier = Cat(C(0, f.SCALE_SHIFT), mantissa, 1) >> shift

            byte = self.beat.word_select(channel, 8).as_signed()
            units = Signal(signed(9), reset_less=True)
            with m.If(is_codes):
                m.d.sync += units.eq(Mux(now.p.channel == channel, f.CELL_UNITS, 0))
            with m.Else():
                m.d.sync += units.eq(Cat(byte[:5], (byte.shift_right(5) - is_key)[:4]))
            number = register(m, Mux(later.p.low, units, units.shift_left(8)))
            product = multiply_add(m, multiplier, number, 1 << f.UNPACK_DROP - 1)
            m.d.comb += self.data[channel].eq(product[f.UNPACK_DROP :])
        return m


assert f.KEY_OFFSET == 1 << 5
