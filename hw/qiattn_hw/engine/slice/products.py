"""Sixteen multipliers, for queries times keys and then for weights times values."""

import operator

from amaranth import Cat, Module, Mux, Signal, signed
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from qiattn.engine import formats as f
from qiattn_hw.arithmetic.multiply import MULTIPLY_LATENCY, multiply_add
from qiattn_hw.arithmetic.reduce import tree, tree_latency
from qiattn_hw.engine import layouts
from qiattn_hw.engine.layouts import BLOCK_BEATS, CHANNELS, ROUNDS, Kind, ends_run, is_kind, is_zero
from qiattn_hw.flow.memory import ram
from qiattn_hw.flow.pipeline import count, delay_flag, flow, register
from qiattn_hw.flow.timeline import Timeline

_PARTS = ROUNDS * BLOCK_BEATS
_VALUES = Kind.VALUE, Kind.MEAN


class Products(wiring.Component):
    """Each multiplier has a table of factors, and one of sums of weighted values.

    The factors are the queries' channels, and then a ring of the latest weights. Two operations on
    one sum must be four cycles apart, which is the shortest row.

    Members:
        queries: the channels of this slice's heads.
        weights: one for each run of a value or a mean, ``WEIGHT_LEAD`` cycles or more before it.
        operations, data: together.
        beat_sum: :func:`qiattn.engine.arithmetic.terms`, summed, ``LATENCY`` cycles later.
        peek: which sums to show, while there are no values.
        outputs: those, two cycles later.
    """

    WEIGHT_LEAD = 2
    LATENCY = 1 + MULTIPLY_LATENCY + tree_latency(CHANNELS)

    def __init__(self) -> None:
        super().__init__(
            {
                "queries": In(flow(layouts.QUERY)),
                "weights": In(flow(f.WEIGHT_BITS)),
                "operations": In(flow(layouts.OPERATION)),
                "data": In(layouts.DATA),
                "beat_sum": Out(layouts.BEAT_SUM),
                "peek": In(layouts.PEEK),
                "outputs": Out(layouts.OUTPUTS),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        line, query, ring_bits = Timeline(m, self.operations), self.queries.p, 4
        new_weight = Cat(count(m, self.weights.valid, ring_bits), 1)
        write_at = register(
            m, Mux(self.queries.valid, Cat(query.part, query.head.round), new_weight)
        )
        writes = [
            delay_flag(m, self.weights.valid | self.queries.valid & (query.half == half))
            for half in (0, 1)
        ]
        written = [
            register(m, Mux(self.queries.valid, channel, self.weights.p))
            for channel in query.channels
        ]

        def part(cycles: int) -> Cat:
            return Cat(line[cycles].p.part, line[cycles].p.round)

        is_value, done = is_kind(line[0], *_VALUES), 1 + MULTIPLY_LATENCY
        weight = Cat(count(m, ends_run(line[0], *_VALUES), ring_bits), 1)
        sum_at = register(m, Mux(is_value, part(0), self.peek.as_value()))
        # A head's first value is that of its first token, and starts the sums afresh.
        is_first = (line[1].p.kind == Kind.VALUE) & is_zero(line[1].p.token)
        adds = register(m, is_kind(line[1], *_VALUES) & ~is_first)
        keeps_sum = delay_flag(m, is_value, done)

        terms = []
        for channel in range(CHANNELS):
            factor = ram(
                m,
                written[channel % len(written)],
                depth=2 * _PARTS,
                style="distributed",
                write=writes[channel // len(written)],
                write_at=write_at,
                read_at=Mux(is_value, weight, part(0)),
            )
            product = Signal(signed(layouts.PRODUCT_BITS))
            so_far = ram(
                m,
                product,
                depth=_PARTS,
                style="distributed",
                write=keeps_sum,
                write_at=part(done),
                read_at=sum_at,
            )
            addend = register(m, so_far, keep_if=adds)
            m.d.comb += [
                product.eq(multiply_add(m, factor, register(m, self.data[channel]), addend)),
                self.outputs[channel].eq(so_far[-layouts.OUTPUTS.elem_shape.width :]),
            ]
            terms.append(product.shift_right(f.TERM_DROP))
        m.d.comb += self.beat_sum.eq(tree(m, terms, operator.add))
        return m
