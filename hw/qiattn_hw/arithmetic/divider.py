"""A pipelined non-restoring divider."""

from typing import Any

from amaranth import C, Cat, Module, Mux, Signal, signed
from amaranth.lib import wiring
from amaranth.lib.data import StructLayout
from amaranth.lib.wiring import In, Out

from qiattn.formats import COUNT_BITS
from qiattn_hw.flow.pipeline import delay_flag, flow, register


class Divider(wiring.Component):
    """:func:`qiattn.fixed.scalars.divide`, by a count. Each stage finds one bit in each cycle.

    Parameters:
        dividend: its shape.
        fraction_bits: how far it is shifted left first.
        interval: the fewest cycles from one division to the next.
        stages: the quotient has ``stages * interval`` bits, and must fit them as a signed
            number.

    Members:
        input: ``dividend`` and ``divisor``.
        output: the quotient, ``latency`` cycles later.
    """

    def __init__(self, *, dividend: Any, fraction_bits: int, interval: int, stages: int) -> None:
        self.fraction_bits, self.interval, self.stages = fraction_bits, interval, stages
        self.latency = stages * interval + 1
        super().__init__(
            {
                "input": In(flow(StructLayout({"dividend": dividend, "divisor": COUNT_BITS}))),
                "output": Out(flow(signed(stages * interval))),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        width = len(self.output.p)
        dividend = Signal(signed(width + COUNT_BITS + 1), reset_less=True)
        m.d.sync += dividend.eq(self.input.p.dividend.shift_left(self.fraction_bits))
        coming, divisor = self.input.valid, self.input.p.divisor
        remainder, bits = dividend[width:], dividend[:width]
        for _ in range(self.stages):
            # The divisor moves a cycle ahead of the rest, which saves choosing between two.
            divisor = register(m, divisor, enable=coming)
            load = delay_flag(m, coming)
            remainder, bits = self._stage(m, load, remainder, bits, divisor)
            coming = delay_flag(m, load, self.interval - 1)
        m.d.comb += [self.output.valid.eq(delay_flag(m, coming)), self.output.p.eq(bits)]
        return m

    def _stage(
        self, m: Module, load: Any, remainder_in: Any, bits_in: Any, divisor: Any
    ) -> tuple[Any, Any]:
        """Use up the top ``interval`` of the bits, and append as many bits of the quotient."""
        remainder = Signal(len(remainder_in), reset_less=True)
        unused = Signal(self.interval, reset_less=True)
        found = Signal(self.interval - 1, reset_less=True)
        before = Mux(load, remainder_in, remainder)
        digits = Mux(load, bits_in[-self.interval :], unused)
        subtract = ~before[-1]
        operand = Cat(divisor, C(0, 1)) ^ subtract.replicate(len(before))
        # The extra low bit carries in the one that completes a negation.
        after = (Cat(1, digits[-1], before[:-1]) + Cat(subtract, operand))[1:-1]
        quotient = Cat(~remainder[-1], found)
        m.d.sync += [remainder.eq(after), unused.eq(digits << 1), found.eq(quotient)]
        return remainder, Cat(quotient, register(m, bits_in[: -self.interval], enable=load))
