"""A row's largest score and its ``log2(Z)``, in the same pass as its exponentials."""

from typing import Any

from amaranth import Array, Cat, Module, Mux, Signal, signed
from amaranth.lib import wiring
from amaranth.lib.data import ArrayLayout
from amaranth.lib.wiring import In, Out

from qiattn.engine import formats as f
from qiattn.formats import PROB_FRAC
from qiattn_hw.arithmetic.octaves import LOG_LATENCY, log2
from qiattn_hw.arithmetic.reduce import tree, tree_latency
from qiattn_hw.engine import layouts
from qiattn_hw.engine.layouts import GROUPS, LANES, ROUNDS, Pass, is_pass
from qiattn_hw.flow.pipeline import delay, delay_flag, flow, register
from qiattn_hw.flow.timeline import Timeline

#: A score less a distrust, or plus a logarithm.
LEVEL = signed(f.SCORE_BITS + 1)
#: The probabilities of a page, summed.
RUN_SUM_BITS = PROB_FRAC + 7

_SUMMING = Pass.ESTIMATE, Pass.NORMALISE
_PAGE_TOP = 2 + tree_latency(LANES)
# The cycles from a run's last scan to its reference.
_REFERENCE = _PAGE_TOP + 4


class LogSum(wiring.Component):
    """``_log_sum`` of :mod:`qiattn.engine.step`. It also totals the weights.

    Parameters:
        sum_delay: the cycles from a run's last scan to its ``run_sum``.

    Members:
        scans, scores, doubt: together. In the two passes that sum, a run is a whole page.
        reference: what to take each score from, ``LOOK_AHEAD`` cycles after its scan: one that
            covers its page while Z is summed, and afterwards ``log2(Z)``.
        run_sum: the run's probabilities.
        tops, log_z, totals: for each round, ``latency`` cycles after a pass's last scan.
    """

    LOOK_AHEAD = _REFERENCE + GROUPS - 1
    AFTER_SUM = 2 + LOG_LATENCY

    def __init__(self, *, sum_delay: int) -> None:
        self.sum_delay, self.latency = sum_delay, sum_delay + self.AFTER_SUM
        super().__init__(
            {
                "scans": In(flow(layouts.SCAN)),
                "scores": In(layouts.SCORES),
                "doubt": In(layouts.DOUBT),
                "reference": Out(LEVEL),
                "run_sum": In(RUN_SUM_BITS),
                "tops": Out(ArrayLayout(LEVEL, ROUNDS)),
                "log_z": Out(ArrayLayout(LEVEL, ROUNDS)),
                "totals": Out(ArrayLayout(f.TOTAL_BITS, ROUNDS)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        line = Timeline(m, self.scans)

        def ends(cycles: int, *purposes: Pass) -> Any:
            return is_pass(line[cycles], *purposes) & line[cycles].p.last

        excess = register(m, self.doubt.doubt - f.TRUSTED)
        distrust = delay(m, register(m, excess[:-1], keep_if=~excess[-1]), _PAGE_TOP - 2)
        page_top = register(m, self._page_top(m, line) - distrust)
        now = line[_PAGE_TOP + 1].p
        for round_, top in enumerate(self.tops):
            is_due = ends(_PAGE_TOP + 1, *_SUMMING) & (now.round == round_)
            with m.If(is_due & (now.opens | (page_top > top))):
                m.d.sync += top.eq(page_top)
        top = Array(self.tops)[line[_PAGE_TOP + 2].p.round]
        octave = register(m, (top + f.OCTAVE - 1).shift_right(f.OCTAVE_FRAC))

        now, octaves = line[_REFERENCE - 1].p, Array(Signal.like(octave) for _ in range(ROUNDS))
        rise = register(m, octave - octaves[now.round], keep_if=ends(_REFERENCE - 1, *_SUMMING))
        other, distrust = line[self.LOOK_AHEAD - 1], delay(m, distrust, 3)
        with m.If(ends(_REFERENCE - 1, *_SUMMING)):
            m.d.sync += octaves[now.round].eq(octave)
            m.d.sync += self.reference.eq(octave.shift_left(f.OCTAVE_FRAC) + distrust)
        with m.Elif(is_pass(other, Pass.MARK, Pass.WEIGH)):
            m.d.sync += self.reference.eq(Array(self.log_z)[other.p.round])

        # Runs end at least four cycles apart, which is time enough for this loop.
        shift = register(m, Mux(rise[6:].any(), 63, rise[:6]))
        now = line[self.sum_delay - 2].p
        so_far = register(m, Array(self.totals)[now.round], keep_if=~now.opens)
        so_far = register(m, so_far >> delay(m, shift, self.sum_delay - _REFERENCE - 2))
        # A weight has fewer bits than a probability, and the total must be that of the weights.
        now, cut = line[self.sum_delay].p, PROB_FRAC - f.WEIGHT_FRAC
        is_weight = delay_flag(m, is_pass(line[self.sum_delay - 1], Pass.WEIGH))
        added = Cat(Mux(is_weight, 0, self.run_sum[:cut]), self.run_sum[cut:])
        total = Signal(f.TOTAL_BITS)
        m.d.comb += total.eq(so_far + added)
        with m.If(ends(self.sum_delay, *_SUMMING, Pass.WEIGH)):
            m.d.sync += Array(self.totals)[now.round].eq(total)

        log, now = log2(m, register(m, total)), line[self.latency - 1].p
        whole = register(m, octaves[line[self.latency - 2].p.round] - PROB_FRAC)
        with m.If(ends(self.latency - 1, *_SUMMING)):
            m.d.sync += Array(self.log_z)[now.round].eq(log + whole.shift_left(f.OCTAVE_FRAC))
        return m

    def _page_top(self, m: Module, line: Timeline) -> Any:
        """The run's largest score, ``_PAGE_TOP`` cycles after its last scan."""

        def larger(a: Any, b: Any) -> Any:
            return Mux(a > b, a, b)

        # With its sign inverted a score is unsigned, and 0 is below all that take part.
        sign = 1 << f.SCORE_BITS - 1
        lanes = [
            register(m, score.as_unsigned() ^ sign, keep_if=takes_part & ~self.doubt.wild)
            for score, takes_part in zip(self.scores, self.scans.p.mask, strict=True)
        ]
        group_top, top = tree(m, lanes, larger), Signal(f.SCORE_BITS, reset_less=True)
        with m.If(line[_PAGE_TOP - 1].p.first | (group_top > top)):
            m.d.sync += top.eq(group_top)
        return (top ^ sign).as_signed()
