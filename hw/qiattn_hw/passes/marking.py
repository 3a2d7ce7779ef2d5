"""Pass 3: normalise the amplitudes, mark them, and total each kind."""

import operator
from typing import Any

from amaranth import Module
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from qiattn.fixed.lanes import PSI_ROUNDING
from qiattn.formats import MARK_FRAC, PSI_FRAC, SCALE_FRAC, U_FRAC
from qiattn_hw import layouts
from qiattn_hw.arithmetic.multiply import MULTIPLY_LATENCY, multiply_add
from qiattn_hw.arithmetic.reduce import reduce_rows
from qiattn_hw.flow.pipeline import delay, delay_flag, flow, forward_beats, register


def rescale(m: Module, u: Any, scale: Any) -> Any:
    """:func:`qiattn.fixed.lanes.rescale`, ``MULTIPLY_LATENCY`` cycles later."""
    product = multiply_add(m, scale, u, PSI_ROUNDING)
    return product[U_FRAC + SCALE_FRAC - MARK_FRAC : U_FRAC + SCALE_FRAC]


class MarkingPass(wiring.Component):
    """:func:`qiattn.fixed.lanes.mark`.

    Members:
        input, ticket: amplitudes and their row's constants, as a row buffer gives them.
        output: normalised and marked amplitudes, ``LATENCY`` cycles after ``input``.
        totals: for each row, the sum and count of its unmarked and of its marked positions.
    """

    LATENCY = MULTIPLY_LATENCY + 1

    def __init__(self, *, lanes: int) -> None:
        super().__init__(
            {
                "input": In(flow(layouts.beat(layouts.AMPLITUDE, lanes))),
                "ticket": In(layouts.MARKING_TICKET),
                "output": Out(flow(layouts.beat(layouts.MARKED_AMPLITUDE, lanes))),
                "totals": Out(flow(layouts.TOTALS)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        scale = register(m, self.ticket.scale)
        threshold = delay(m, self.ticket.threshold, 1 + MULTIPLY_LATENCY)
        lanes, lives = list(self.output.p.lanes), []
        for lane, out in zip(self.input.p.lanes, lanes, strict=True):
            amplitude = rescale(m, lane.u, scale)
            live = delay(m, lane.live, MULTIPLY_LATENCY)
            lives.append(register(m, live))
            m.d.comb += [
                out.psi.eq(register(m, amplitude[MARK_FRAC - PSI_FRAC :])),
                out.marked.eq(register(m, ~live | (amplitude >= threshold))),
            ]
        forward_beats(m, self.input, self.output, self.LATENCY)

        valid, last = delay_flag(m, self.output.valid), register(m, self.output.p.last)
        for kind in (0, 1):
            chosen = [live & (out.marked == kind) for out, live in zip(lanes, lives, strict=True)]
            amplitudes = [register(m, out.psi, keep_if=out.marked == kind) for out in lanes]
            members = [register(m, member) for member in chosen]
            for total, values in (
                (self.totals.p.sums[kind], amplitudes),
                (self.totals.p.counts[kind], members),
            ):
                done, result = reduce_rows(
                    m, values, operator.add, valid=valid, last=last, width=len(total)
                )
                m.d.comb += total.eq(result)
        m.d.comb += self.totals.valid.eq(done)
        return m
