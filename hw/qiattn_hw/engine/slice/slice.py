"""One slice: its blocks, and its query heads' settings."""

from amaranth import Array, Module
from amaranth.lib import wiring
from amaranth.lib.data import ArrayLayout, StructLayout
from amaranth.lib.wiring import In, Out, connect, flipped

from qiattn_hw.engine import layouts
from qiattn_hw.engine.layouts import BEAT_BITS, LANES, ROUNDS
from qiattn_hw.engine.slice.lanes import Lanes
from qiattn_hw.engine.slice.products import Products
from qiattn_hw.engine.slice.scores import Scores
from qiattn_hw.engine.slice.screen import Screen
from qiattn_hw.flow.pipeline import delay_flag, flow, register
from qiattn_hw.flow.timeline import Moment, Timeline, drive
from qiattn_hw.layouts import COEFFICIENTS, STEPS_BITS

#: What the steps of amplification give a query head.
AMPLIFIED = StructLayout(
    {"head": layouts.HEAD, "coefficients": ArrayLayout(COEFFICIENTS, 2), "steps": STEPS_BITS}
)


class Slice(wiring.Component):
    """All slices get the same inputs, and each picks out its own heads' settings.

    Parameters:
        number: which slice it is.

    Members:
        fetch_gap, settings, queries, amplified: what is known of the step and of each head.
        operations, data: together.
        codes: the beat, ``CODES_DELAY`` cycles after its operation.
        scans, wanted, marks: see :class:`Lanes`, whose latencies start ``SCAN_DELAY`` cycles on.
        peek: a part of a round's output.
        outputs, result: two cycles later.
    """

    CODES_DELAY = Products.LATENCY + Screen.CODES_DELAY
    #: The cycles from a run's last operation until its scores can be read.
    SETTLED = Products.LATENCY + Scores.SETTLED
    SCAN_DELAY = Scores.READ_LATENCY
    #: The cycles by which a weighing's last scan must lead its value's first operation.
    WEIGHT_LEAD = SCAN_DELAY + Lanes.WEIGHT_LATENCY + Products.WEIGHT_LEAD

    def __init__(self, *, number: int) -> None:
        self.number = number
        super().__init__(
            {
                "fetch_gap": In(layouts.STEP["fetch_gap"].shape),
                "settings": In(flow(layouts.HEAD_SETTINGS)),
                "queries": In(flow(layouts.QUERY)),
                "amplified": In(flow(AMPLIFIED)),
                "operations": In(flow(layouts.OPERATION)),
                "data": In(layouts.DATA),
                "codes": In(BEAT_BITS),
                "scans": In(flow(layouts.SCAN)),
                "wanted": Out(LANES),
                "marks": Out(flow(layouts.MARKS)),
                "peek": In(layouts.PEEK),
                "outputs": Out(layouts.OUTPUTS),
                "result": Out(layouts.RESULT),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.products = products = Products()
        m.submodules.screen = screen = Screen()
        m.submodules.scores = scores = Scores()
        m.submodules.lanes = lanes = Lanes()

        is_own = self.queries.valid & (self.queries.p.head.slice == self.number)
        drive(m, products.queries, Moment(is_own, self.queries.p))
        connect(m, flipped(self.operations), products.operations)
        connect(m, lanes.weights, products.weights)
        # Clearing the last stage keeps it out of a shift-register LUT, which is slow to fan out.
        valid, operation = Timeline(m, self.operations)[Products.LATENCY - 1]
        summed = Moment(delay_flag(m, valid), register(m, operation, keep_if=valid))
        for block in (screen, scores):
            drive(m, block.operations, summed)
            m.d.comb += block.beat_sum.eq(products.beat_sum)
        connect(m, flipped(self.scans), scores.scans)
        drive(m, lanes.scans, Timeline(m, self.scans)[self.SCAN_DELAY])
        connect(m, lanes.marks, flipped(self.marks))
        m.d.comb += [
            products.data.eq(self.data),
            products.peek.eq(self.peek),
            screen.codes.eq(self.codes),
            scores.offsets.eq(screen.offsets),
            scores.new_doubt.eq(screen.doubt),
            lanes.fetch_gap.eq(self.fetch_gap),
            lanes.scores.eq(scores.scores),
            lanes.doubt.eq(scores.doubt),
            self.wanted.eq(lanes.wanted),
            self.outputs.eq(products.outputs),
        ]

        given, amplified, steps = self.settings.p.settings, self.amplified.p, []
        for round_ in range(ROUNDS):
            own, head = lanes.operators[round_], round_ * layouts.SLICES + self.number
            is_given, is_amplified = (
                source.valid & (source.p.head.as_value() == head)
                for source in (self.settings, self.amplified)
            )
            m.d.comb += [
                scores.biases[round_].eq(register(m, given.bias, enable=is_given)),
                own.relative.eq(register(m, given.relative, enable=is_given)),
                own.mark_gap.eq(register(m, given.mark_gap, enable=is_given)),
                own.coefficients.eq(register(m, amplified.coefficients, enable=is_amplified)),
            ]
            steps.append(register(m, amplified.steps, enable=is_amplified))

        round_ = register(m, self.peek.round)
        m.d.sync += [
            self.result.total.eq(Array(lanes.totals)[round_]),
            self.result.steps.eq(Array(steps)[round_]),
            self.result.saturated.eq(lanes.saturated.bit_select(round_, 1)),
        ]
        return m
