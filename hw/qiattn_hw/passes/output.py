"""Pass 4: each probability is ``(psi + shift)² + floor``, rounded to binary16."""

from typing import Any

from amaranth import C, Cat, Module, Mux
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from qiattn.fixed.lanes import SQUARE_BIAS
from qiattn.formats import (
    BLEND_BITS,
    FLOOR_FRAC,
    HALF_BITS,
    MARK_FRAC,
    PROB_FRAC,
    PSI_FRAC,
    SQUARE_FRAC,
)
from qiattn_hw import layouts
from qiattn_hw.arithmetic.binary16 import FixedToHalf
from qiattn_hw.arithmetic.multiply import MULTIPLY_LATENCY, SQUARE_LATENCY, square_add
from qiattn_hw.flow.pipeline import delay, delay_flag, flow, forward_beats, register
from qiattn_hw.passes.marking import rescale


class OutputPass(wiring.Component):
    """:func:`qiattn.fixed.lanes.probability`, then :func:`qiattn.fixed.lanes.to_half`.

    Members:
        input, ticket: amplitudes and their row's constants, as a row buffer gives them.
        output: probabilities, ``LATENCY`` cycles after ``input``.
        row_end: each row's status, in the cycle after its last beat.
    """

    LATENCY = SQUARE_LATENCY + FixedToHalf.LATENCY

    def __init__(self, *, lanes: int) -> None:
        super().__init__(_members(layouts.MARKED_AMPLITUDE, layouts.OUTPUT_TICKET, lanes))

    def elaborate(self, platform: object) -> Module:
        m = Module()
        # The floor is chosen into a register that the multiplier reads in its last cycle.
        floor_wait = SQUARE_LATENCY - 2
        pair = self.ticket.coefficients
        shifts = [register(m, kind.shift) for kind in pair]
        floors = [delay(m, kind.floor, 1 + floor_wait) for kind in pair]
        squares = []
        for lane in self.input.p.lanes:
            blend = (lane.psi + Mux(lane.marked, shifts[1], shifts[0]))[:BLEND_BITS].as_signed()
            floor = register(m, Mux(delay(m, lane.marked, floor_wait), floors[1], floors[0]))
            total = square_add(m, blend, Cat(C(SQUARE_BIAS, SQUARE_FRAC - FLOOR_FRAC), floor))
            squares.append((total, delay(m, ~lane.marked | lane.psi.any(), SQUARE_LATENCY)))
        _round_and_send(m, self, squares)
        return m


class SoftmaxOutputPass(wiring.Component):
    """A softmax-only core's last pass: each probability is ``(u * scale)²``.

    It has the members of :class:`OutputPass`, and gives the bits that a whole core gives at r = 0.
    """

    LATENCY = MULTIPLY_LATENCY + OutputPass.LATENCY

    def __init__(self, *, lanes: int) -> None:
        super().__init__(_members(layouts.AMPLITUDE, layouts.SOFTMAX_TICKET, lanes))

    def elaborate(self, platform: object) -> Module:
        m = Module()
        scale = register(m, self.ticket.scale)
        psis = (rescale(m, lane.u, scale)[MARK_FRAC - PSI_FRAC :] for lane in self.input.p.lanes)
        # A masked position has u = 0, so it comes out as 0 with no further care.
        _round_and_send(m, self, [(square_add(m, psi, SQUARE_BIAS), 1) for psi in psis])
        return m


def _members(lane: Any, ticket: Any, lanes: int) -> dict[str, Any]:
    return {
        "input": In(flow(layouts.beat(lane, lanes))),
        "ticket": In(ticket),
        "output": Out(flow(layouts.beat(HALF_BITS, lanes))),
        "row_end": Out(flow(layouts.ROW_END)),
    }


def _round_and_send(m: Module, ports: Any, squares: list[tuple[Any, Any]]) -> None:
    """Drive a pass's outputs from each lane's square, and whether the lane is live."""
    for index, (total, live) in enumerate(squares):
        m.submodules[f"round{index}"] = rounder = FixedToHalf()
        m.d.comb += [
            rounder.prob.eq(total[SQUARE_FRAC - PROB_FRAC :]),
            rounder.live.eq(live),
            ports.output.p.lanes[index].eq(rounder.half),
        ]
    forward_beats(m, ports.input, ports.output, ports.LATENCY)
    m.d.comb += [
        ports.row_end.valid.eq(delay_flag(m, ports.output.valid & ports.output.p.last)),
        ports.row_end.p.eq(delay(m, ports.ticket.end, 1 + ports.LATENCY)),
    ]
