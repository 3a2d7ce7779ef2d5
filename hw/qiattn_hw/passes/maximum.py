"""Pass 1: the largest logit of each row."""

from amaranth import Module
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from qiattn.formats import HALF_BITS, HALF_NEG_INF
from qiattn_hw import layouts
from qiattn_hw.arithmetic.binary16 import larger
from qiattn_hw.arithmetic.reduce import reduce_rows
from qiattn_hw.flow.pipeline import flow


class MaximumPass(wiring.Component):
    """A comparator tree across the lanes, and a running maximum along the row.

    Members:
        input: binary16 logits, each finite or -inf.
        maximum: one for each row.
    """

    def __init__(self, *, lanes: int) -> None:
        super().__init__(
            {"input": In(flow(layouts.beat(HALF_BITS, lanes))), "maximum": Out(flow(HALF_BITS))}
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        done, maximum = reduce_rows(
            m,
            list(self.input.p.lanes),
            larger,
            valid=self.input.valid,
            last=self.input.p.last,
            width=HALF_BITS,
            identity=HALF_NEG_INF,
        )
        m.d.comb += [self.maximum.valid.eq(done), self.maximum.p.eq(maximum)]
        return m
