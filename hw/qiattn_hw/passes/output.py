"""Pass 4: each probability is ``(psi + shift)² + floor``, rounded to binary16."""

from amaranth import C, Cat, Module, Mux
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from qiattn.fixed.lanes import SQUARE_BIAS
from qiattn.formats import BLEND_BITS, FLOOR_FRAC, HALF_BITS, PROB_FRAC, SQUARE_FRAC
from qiattn_hw import layouts
from qiattn_hw.arithmetic.binary16 import FixedToHalf
from qiattn_hw.arithmetic.multiply import SQUARE_LATENCY, square_add
from qiattn_hw.flow.pipeline import delay, delay_flag, flow, forward_beats, register


class OutputPass(wiring.Component):
    """:func:`qiattn.fixed.lanes.probability`, then :func:`qiattn.fixed.lanes.to_half`.

    Members:
        input, ticket: amplitudes and their row's constants, as a row buffer gives them.
        output: probabilities, ``LATENCY`` cycles after ``input``.
        row_end: each row's status, in the cycle after its last beat.
    """

    LATENCY = SQUARE_LATENCY + FixedToHalf.LATENCY

    def __init__(self, *, lanes: int) -> None:
        super().__init__(
            {
                "input": In(flow(layouts.beat(layouts.MARKED_AMPLITUDE, lanes))),
                "ticket": In(layouts.OUTPUT_TICKET),
                "output": Out(flow(layouts.beat(HALF_BITS, lanes))),
                "row_end": Out(flow(layouts.ROW_END)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        # The floor is chosen into a register that the multiplier reads in its last cycle.
        floor_wait = SQUARE_LATENCY - 2
        pair = self.ticket.coefficients
        shifts = [register(m, kind.shift) for kind in pair]
        floors = [delay(m, kind.floor, 1 + floor_wait) for kind in pair]
        for index, lane in enumerate(self.input.p.lanes):
            blend = (lane.psi + Mux(lane.marked, shifts[1], shifts[0]))[:BLEND_BITS].as_signed()
            floor = register(m, Mux(delay(m, lane.marked, floor_wait), floors[1], floors[0]))
            total = square_add(m, blend, Cat(C(SQUARE_BIAS, SQUARE_FRAC - FLOOR_FRAC), floor))
            m.submodules[f"round{index}"] = rounder = FixedToHalf()
            m.d.comb += [
                rounder.prob.eq(total[SQUARE_FRAC - PROB_FRAC :]),
                rounder.live.eq(delay(m, ~lane.marked | lane.psi.any(), SQUARE_LATENCY)),
                self.output.p.lanes[index].eq(rounder.half),
            ]
        forward_beats(m, self.input, self.output, self.LATENCY)
        m.d.comb += [
            self.row_end.valid.eq(delay_flag(m, self.output.valid & self.output.p.last)),
            self.row_end.p.eq(delay(m, self.ticket.end, 1 + self.LATENCY)),
        ]
        return m
