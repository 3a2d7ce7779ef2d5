"""What every pass does to a group of scores: compare, exponentiate, square and sum."""

import operator
from typing import Any

from amaranth import Array, C, Cat, Module, Mux, Signal, signed
from amaranth.lib import wiring
from amaranth.lib.data import ArrayLayout, StructLayout
from amaranth.lib.wiring import In, Out

from qiattn.engine import formats as f
from qiattn.fixed.lanes import SQUARE_BIAS
from qiattn.formats import BLEND_BITS, FLOOR_FRAC, PROB_FRAC, SQUARE_FRAC
from qiattn_hw.arithmetic.multiply import SQUARE_LATENCY, square_add
from qiattn_hw.arithmetic.octaves import AMPLITUDE_LATENCY, amplitude
from qiattn_hw.arithmetic.reduce import accumulate, add_choice, reduce_rows, tree, tree_latency
from qiattn_hw.engine import layouts
from qiattn_hw.engine.layouts import LANES, ROUNDS, Pass, is_pass
from qiattn_hw.engine.slice.log_sum import LEVEL, RUN_SUM_BITS, LogSum
from qiattn_hw.flow.pipeline import delay, delay_flag, flow, register
from qiattn_hw.flow.timeline import Timeline
from qiattn_hw.layouts import COEFFICIENTS

#: What the operator needs of each query head.
OPERATOR = StructLayout(
    {"relative": 1, "mark_gap": f.MARK_GAP_BITS, "coefficients": ArrayLayout(COEFFICIENTS, 2)}
)

# The cycles from a scan to each stage's result.
_GAP = LogSum.LOOK_AHEAD + 1
_AMPLITUDE = _GAP + AMPLITUDE_LATENCY
_SQUARE = _AMPLITUDE + 1 + SQUARE_LATENCY
_RUN_SUM = _SQUARE + 2 + tree_latency(LANES)


class Lanes(wiring.Component):
    """One pipeline serves all passes. Outside the last, its coefficients are 0.

    Members:
        fetch_gap: the step's.
        operators: for each round.
        scans, scores, doubt: together. Z is known ``LATENCY`` cycles after its pass's last scan,
            and a later pass uses it ``Z_NEEDED`` cycles after each scan.
        wanted: the tokens to fetch, ``WANTED_LATENCY`` cycles after their scan.
        marks: a round's sums. They stand until the next round's come.
        weights: ``WEIGHT_LATENCY`` cycles after a weighing's last scan.
        totals, saturated: for each round, the fields of the result.
    """

    WANTED_LATENCY, WEIGHT_LATENCY = _GAP, _RUN_SUM
    LATENCY = _RUN_SUM + LogSum.AFTER_SUM
    Z_NEEDED = LogSum.LOOK_AHEAD - 3

    def __init__(self) -> None:
        super().__init__(
            {
                "fetch_gap": In(signed(f.FETCH_GAP_BITS)),
                "operators": In(ArrayLayout(OPERATOR, ROUNDS)),
                "scans": In(flow(layouts.SCAN)),
                "scores": In(layouts.SCORES),
                "doubt": In(layouts.DOUBT),
                "wanted": Out(LANES),
                "marks": Out(flow(layouts.MARKS)),
                "weights": Out(flow(f.WEIGHT_BITS)),
                "totals": Out(ArrayLayout(layouts.RESULT["total"].shape, ROUNDS)),
                "saturated": Out(ROUNDS),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        line = Timeline(m, self.scans)
        m.submodules.log_sum = log_sum = LogSum(sum_delay=_RUN_SUM)
        wiring.connect(m, wiring.flipped(self.scans), log_sum.scans)
        m.d.comb += [log_sum.scores.eq(self.scores), log_sum.doubt.eq(self.doubt)]

        bound, wild = self._bound(m, line, log_sum), delay(m, self.doubt.wild, _GAP)
        early, late = (self._coefficients(m, line[at]) for at in (_AMPLITUDE - 1, _SQUARE - 3))
        amplitudes, marked, probs = [], [], []
        for lane, score in enumerate(delay(m, self.scores, LogSum.LOOK_AHEAD)):
            gap, reaches = register(m, log_sum.reference - score), register(m, score >= bound)
            m.d.comb += self.wanted[lane].eq(reaches | wild)
            live = line[_GAP].p.mask[lane]
            amplitudes.append(amplitude(m, gap, live & ~wild))
            marked.append(delay(m, reaches & live, AMPLITUDE_LATENCY))

            shift = Mux(marked[-1], early[1].shift, early[0].shift)
            blend = register(m, add_choice(amplitudes[-1], shift)[:BLEND_BITS].as_signed())
            kind = delay(m, marked[-1], _SQUARE - _AMPLITUDE - 2)
            floor = register(m, Mux(kind, late[1].floor, late[0].floor))
            square = square_add(m, blend, Cat(C(SQUARE_BIAS, SQUARE_FRAC - FLOOR_FRAC), floor))
            prob = square[SQUARE_FRAC - PROB_FRAC : SQUARE_FRAC + 1]
            probs.append(register(m, prob, keep_if=line[_SQUARE].p.mask[lane]))

        group_sum, first = tree(m, probs, operator.add), delay_flag(m, line[_RUN_SUM - 2].p.first)
        run_sum = accumulate(m, group_sum, first=first, width=RUN_SUM_BITS)
        done, cut = line[_RUN_SUM], PROB_FRAC - f.WEIGHT_FRAC
        m.d.comb += [
            log_sum.run_sum.eq(run_sum),
            self.weights.valid.eq(is_pass(done, Pass.WEIGH) & done.p.last),
            self.weights.p.eq(run_sum[cut:]),
        ]
        for round_, (top, total) in enumerate(zip(log_sum.tops, log_sum.totals, strict=True)):
            m.d.comb += self.totals[round_].eq(total[cut:])
            m.d.sync += self.saturated[round_].eq(top >= (1 << f.LOGIT_BITS - 1) - 1)
        self._sum_marks(m, line[_AMPLITUDE + 1], amplitudes, marked)
        return m

    def _bound(self, m: Module, line: Timeline, log_sum: LogSum) -> Any:
        """The score from which a token is fetched, or is marked, ``LOOK_AHEAD`` cycles later."""
        scan = line[self.Z_NEEDED].p
        selecting, own = scan.purpose == Pass.SELECT, Array(self.operators)[scan.round]
        from_top = own.relative & ~selecting
        anchors = [Array(each)[scan.round] for each in (log_sum.tops, log_sum.log_z)]
        anchor, gap = Signal(LEVEL, reset_less=True), Signal.like(self.fetch_gap, reset_less=True)
        m.d.sync += anchor.eq(Mux(from_top, *anchors))
        m.d.sync += gap.eq(Mux(selecting, self.fetch_gap, own.mark_gap))
        doubt = delay(m, self.doubt.doubt, LogSum.LOOK_AHEAD - 1)
        return register(m, register(m, anchor - gap) - doubt)

    def _coefficients(self, m: Module, scan: Any) -> Any:
        """Those of the scan's round, a cycle later."""
        own = Array(each.coefficients.as_value() for each in self.operators)[scan.p.round]
        held = register(m, own, keep_if=scan.p.purpose == Pass.WEIGH)
        return OPERATOR["coefficients"].shape(held)

    def _sum_marks(self, m: Module, scan: Any, amplitudes: list[Any], marked: list[Any]) -> None:
        """The scan is a cycle behind the other two."""
        pairs, marks = list(zip(amplitudes, marked, strict=True)), self.marks.p
        columns = [[register(m, a, keep_if=mark == kind) for a, mark in pairs] for kind in (0, 1)]
        columns.append([register(m, mark) for mark in marked])
        for held, values in zip((*marks.sums, marks.count), columns, strict=True):
            done, total = reduce_rows(
                m,
                values,
                operator.add,
                valid=is_pass(scan, Pass.MARK),
                last=scan.p.last & scan.p.closes,
                width=len(held),
            )
            m.d.comb += held.eq(register(m, total, enable=done))
        m.d.comb += self.marks.valid.eq(delay_flag(m, done))
