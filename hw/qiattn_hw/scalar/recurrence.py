"""The steps of amplification, on a row's two sums of amplitudes."""

from typing import Any

from amaranth import Cat, Module, Mux, Signal, signed
from amaranth.lib import wiring
from amaranth.lib.data import StructLayout
from amaranth.lib.wiring import In, Out

from qiattn.fixed.scalars import MASS_DROP
from qiattn.formats import BUDGET_DROP, SHARE_FRAC, SUM_BITS
from qiattn.geometry import STEP_CYCLES
from qiattn.settings import StopRule
from qiattn_hw import layouts
from qiattn_hw.arithmetic.multiply import (
    PORT_BITS,
    Product,
    chain_latency,
    split,
    sum_of_products,
)
from qiattn_hw.flow.pipeline import delay, delay_flag, flow, register
from qiattn_hw.flow.row_tables import RowTables

_STEP_LATENCY = chain_latency(4)
_BUDGET_LATENCY = chain_latency(3)
assert STEP_CYCLES == _STEP_LATENCY + 2

# A row's slot in the ring runs this many cycles ahead of its sums: a table read, and a choice.
_SLOT_LEAD = 2


class Recurrence(wiring.Component):
    """:func:`qiattn.fixed.scalars.recurrence`, as a ring that ``STEP_CYCLES`` rows can share.

    A row goes round once for each step and once more. On each turn the ring judges the sums that
    it has while it works out the next. A row that has stopped keeps turning, so that rows leave
    in order, and time does not depend on data.

    Parameters:
        rows_in_flight: the most rows that may be in the datapath at once.

    Members:
        rows, totals, shares: for each row, in that order.
        progress: each state that is accepted, beginning with that of no steps.
        done: the oldest row's last progress has been given.
    """

    def __init__(self, *, rows_in_flight: int) -> None:
        self.rows_in_flight = rows_in_flight
        super().__init__(
            {
                "rows": In(flow(layouts.row(rows_in_flight))),
                "totals": In(flow(layouts.TOTALS)),
                "shares": In(flow(SHARE_FRAC + 1)),
                "progress": Out(flow(layouts.progress(rows_in_flight))),
                "done": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        tables = RowTables(m, self.rows_in_flight)
        slot_layout = StructLayout({"index": tables.index_bits, "step": layouts.STEPS_BITS})
        slot = Signal(slot_layout, reset_less=True)
        valid, fresh = self._schedule(m, tables, slot)

        # A cycle before the turn: what the row came in with.
        first, marked_count = (
            tables.store(value, write=self.totals.valid, read_at=slot.index)
            for value in (self.totals.p.sums, self.totals.p.counts[1])
        )
        share = tables.store(self.shares.p, write=self.shares.valid, read_at=slot.index)
        reverse, rule, limit = (
            tables.recall(self.rows, name, slot.index) for name in ("reverse", "rule", "limit")
        )
        odd = register(m, slot.step[0])

        # The turn. A fresh row takes the place of what comes round.
        rest, marked = (Signal(signed(SUM_BITS), reset_less=True, name=n) for n in ("b", "a"))
        going = Signal(reset_less=True)
        lead = (rest - marked)[:SUM_BITS].as_signed()
        next_marked = _step(m, lead, marked, register(m, share))
        next_rest = delay(m, lead, STEP_CYCLES - 1) - next_marked

        first_rest, first_marked = register(m, first)
        negated = register(m, reverse ^ odd).replicate(SUM_BITS).as_signed()
        gains = (rest ^ negated) - first_rest, marked - first_marked
        over_budget = _over_budget(
            m, gains[1], marked + first_marked, register(m, marked_count), register(m, limit)
        )
        accepted, goes_on = _judge(
            m,
            going=going,
            rule=register(m, rule),
            odd=register(m, odd),
            lead=lead,
            rest=rest,
            over_budget=over_budget,
        )
        with m.If(fresh):
            m.d.sync += [
                rest.eq(first[0] ^ reverse.replicate(SUM_BITS)),
                marked.eq(first[1]),
                going.eq(marked_count.any()),
            ]
        with m.Else():
            m.d.sync += [rest.eq(next_rest), marked.eq(next_marked), going.eq(goes_on)]

        verdict = _BUDGET_LATENCY + 1
        judged = delay(m, slot, _SLOT_LEAD + verdict)
        m.d.comb += [
            self.progress.valid.eq(
                delay_flag(m, valid, _SLOT_LEAD + verdict)
                & (accepted | delay(m, fresh, 1 + verdict))
            ),
            self.progress.p.index.eq(judged.index),
            self.progress.p.steps.eq(judged.step),
            *(self.progress.p.gains[k].eq(delay(m, gains[k], verdict)) for k in (0, 1)),
        ]
        return m

    def _schedule(self, m: Module, tables: RowTables, slot: Any) -> tuple[Any, Any]:
        """Send a row round again, or let one in. Give the slot's valid and, later, fresh flags."""
        valid, enter = Signal(), Signal()
        entered = tables.count(enter)
        # Rows of one tile turn equally often, but those of the next might overtake them.
        opens_tile = tables.recall(self.rows, "opens_tile", entered)
        empty = delay_flag(m, entered == tables.count(self.done))
        waiting = delay_flag(m, (entered != tables.count(self.shares.valid)) & ~enter)

        steps = tables.recall(self.rows, "steps", slot.index)
        final = delay(m, register(m, slot.step) == steps, STEP_CYCLES - 2)
        returning, back = delay_flag(m, valid, STEP_CYCLES - 1), delay(m, slot, STEP_CYCLES - 1)
        again = returning & ~final
        m.d.comb += [
            enter.eq(waiting & ~again & (empty | ~opens_tile)),
            self.done.eq(delay_flag(m, returning & final)),
        ]
        m.d.sync += [
            valid.eq(again | enter),
            slot.index.eq(Mux(again, back.index, entered)),
            slot.step.eq(Mux(again, back.step + 1, 0)),
        ]
        return valid, delay(m, ~again, _SLOT_LEAD)


def _step(m: Module, lead: Any, marked: Any, share: Any) -> Any:
    """``marked + 2 * share * lead``, rounded, ``STEP_CYCLES - 1`` cycles later."""
    share_low, share_high = split(share)
    # The product is summed in four parts, smallest first, and the sum loses low bits between parts.
    # With ``lead`` split here, it loses just the bits that rounding the whole product would.
    cut = SHARE_FRAC - 1 - PORT_BITS
    lead_low, lead_high = split(lead, cut)
    terms = [
        Product(lead_low, share_low),
        Product(lead_high, share_low, drop=cut),
        Product(lead_low, share_high, drop=PORT_BITS - cut),
        Product(lead_high, share_high, drop=cut),
    ]
    change = sum_of_products(m, terms, constant=1 << SHARE_FRAC - 2)
    return register(m, (delay(m, marked, _STEP_LATENCY) + change)[:SUM_BITS].as_signed())


def _over_budget(m: Module, gain: Any, both: Any, marked_count: Any, limit: Any) -> Any:
    """Whether ``gain * both``, which is k times the mass moved, exceeds k times the limit."""
    low, high = split(gain.shift_left(PORT_BITS - MASS_DROP))
    coarse = both[BUDGET_DROP:SUM_BITS]
    terms = [
        Product(coarse, low),
        Product(coarse, high, drop=PORT_BITS),
        Product(Cat(~limit, 1).as_signed(), marked_count),
    ]
    return ~sum_of_products(m, terms)[-1]


def _judge(
    m: Module, *, going: Any, rule: Any, odd: Any, lead: Any, rest: Any, over_budget: Any
) -> tuple[Any, Any]:
    """Whether this turn's sums are accepted, and, as the next turn's arrive, whether to go on."""
    guarded = rule == StopRule.GUARDED
    # The next step raises the marked sum if the lead is positive. After the first step of a
    # pair, the pair raises it if the rest is positive.
    held_lead = register(m, lead)
    step_fails = register(m, rule == StopRule.OPTIMAL) & ~_positive(held_lead)
    pair_fails = register(m, guarded & odd & ~_positive(rest))
    in_pair, checked, going = (
        delay(m, flag, _BUDGET_LATENCY) for flag in (guarded & odd, guarded & ~odd, going)
    )
    alive = register(m, going & ~(checked & over_budget))
    fails = delay(m, step_fails | pair_fails, _BUDGET_LATENCY)
    return alive & ~register(m, in_pair), register(m, alive & ~fails)


def _positive(value: Any) -> Any:
    return ~value[-1] & value.any()
