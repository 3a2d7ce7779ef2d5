"""Pass 2: masks, ``u = exp((logit - maximum) / 2)`` and ``Z = sum(u²)``."""

import operator
from typing import Any

from amaranth import Cat, Module
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from qiattn.formats import ENERGY_BITS, GAP_BITS, HALF_BITS, LOGIT_BITS, LOGIT_FRAC
from qiattn.logits import MASK_GAP
from qiattn.tables import EXPONENTIAL
from qiattn_hw import layouts
from qiattn_hw.arithmetic.binary16 import HalfToFixed
from qiattn_hw.arithmetic.interpolator import Interpolator
from qiattn_hw.arithmetic.multiply import Product, chain_latency, sum_of_products
from qiattn_hw.arithmetic.reduce import reduce_rows
from qiattn_hw.flow.pipeline import delay, delay_flag, flow, forward_beats, register

_MASK_BIT = (int(MASK_GAP) << LOGIT_FRAC).bit_length() - 1


class ExponentialPass(wiring.Component):
    """:func:`qiattn.fixed.lanes.exponential`.

    Members:
        input, ticket: logits and their row's maximum, as a row buffer gives them.
        output: amplitudes, ``LATENCY`` cycles after ``input``.
        energy: each row's ``Z``.
    """

    LATENCY = HalfToFixed.LATENCY + 2 + Interpolator.LATENCY

    def __init__(self, *, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(
            {
                "input": In(flow(layouts.beat(HALF_BITS, lanes))),
                "ticket": In(HALF_BITS),
                "output": Out(flow(layouts.beat(layouts.AMPLITUDE, lanes))),
                "energy": Out(flow(ENERGY_BITS)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.maximum = top = HalfToFixed()
        m.submodules.table = table = Interpolator(table=EXPONENTIAL, lanes=self.lanes)
        # ~maximum is -maximum - 1, and so the one's complement of -maximum less one if positive.
        m.d.comb += top.half.eq(self.ticket ^ 1 << HALF_BITS - 1)
        borrow = (~top.negative).replicate(LOGIT_BITS)
        not_top = register(m, (borrow + top.ones_complement)[:LOGIT_BITS].as_signed())

        for lane, (bits, out) in enumerate(
            zip(self.input.p.lanes, self.output.p.lanes, strict=True)
        ):
            m.submodules[f"logit{lane}"] = logit = HalfToFixed()
            m.d.comb += logit.half.eq(bits)
            # logit + ~maximum is ~gap, which is what the table wants. The low bit is a carry in.
            total = (
                Cat(1, not_top).as_signed() + Cat(logit.negative, logit.ones_complement).as_signed()
            )
            not_gap = register(m, total[1:])
            finite = delay(m, ~logit.half.exponent.all(), HalfToFixed.LATENCY + 1)
            near = not_gap[GAP_BITS:].all()
            m.d.comb += [
                table.complements[lane].eq(register(m, not_gap[:GAP_BITS], keep_if=finite & near)),
                out.u.eq(table.results[lane]),
                out.live.eq(delay(m, finite & _within_mask_gap(not_gap), 1 + table.LATENCY)),
            ]
        forward_beats(m, self.input, self.output, self.LATENCY)

        squares = sum_of_products(m, [Product(u, u) for u in table.results])
        done, energy = reduce_rows(
            m,
            [squares],
            operator.add,
            valid=delay_flag(m, self.output.valid, chain_latency(self.lanes)),
            last=delay(m, self.output.p.last, chain_latency(self.lanes)),
            width=ENERGY_BITS,
        )
        m.d.comb += [self.energy.valid.eq(done), self.energy.p.eq(energy)]
        return m


def _within_mask_gap(not_gap: Any) -> Any:
    """Whether the gap is below the limit, which is a power of two, or exactly on it."""
    return not_gap[_MASK_BIT + 1 :].all() & (not_gap[_MASK_BIT] | not_gap[:_MASK_BIT].all())
