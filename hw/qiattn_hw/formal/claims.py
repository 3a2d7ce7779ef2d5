"""What is claimed, and what must be reachable, at the ports of the core and of its blocks."""

from itertools import pairwise
from typing import Any

from amaranth import Module, ResetInserter, Signal

from qiattn.tile import Fault
from qiattn_hw.flow.pipeline import count, delay_flag
from qiattn_hw.flow.row_buffer import READ_LATENCY
from qiattn_hw.formal import axi
from qiattn_hw.formal.ledger import balance, fixed_delay
from qiattn_hw.passes.exponential import ExponentialPass
from qiattn_hw.passes.marking import MarkingPass
from qiattn_hw.passes.output import SoftmaxOutputPass


class Claims:
    """Watches a core, given its blocks by name, and drives none of it.

    Attributes:
        given: what AXI promises of the core's inputs. Nothing else goes unproved.
        claims: what must hold in every cycle.
        covers: what must be possible.
    """

    def __init__(self, m: Module, blocks: dict[str, Any]) -> None:
        self.claims: dict[str, Any] = {}
        self.covers: dict[str, Any] = {}
        self._blocks = blocks
        core = blocks["core"]
        self._sizes = core.sizes
        self.given = axi.manager_rules(m, core.control)
        self.given |= axi.sender_rules(m, "requests", core.requests)
        self._ports(m)

        # These counters forget what the datapath forgets.
        inner = Module()
        m.submodules.datapath_claims = ResetInserter(blocks["egress"].abort)(inner)
        self._rows(inner)
        self._dividers(inner)
        self._beats(inner)
        self._tile_ends(inner)

    def _ports(self, m: Module) -> None:
        core, control, egress = (self._blocks[name] for name in ("core", "control", "egress"))
        bus, replies = core.control, core.replies
        discard = delay_flag(m, control.commands.discard)
        self.claims |= axi.subordinate_rules(m, bus, outstanding=1)
        self.claims |= axi.sender_rules(m, "replies", replies, unless=discard)
        for name, channel in (("B", bus.b), ("R", bus.r), ("replies", replies)):
            waited = delay_flag(m, axi.stalled(channel))
            self.covers[f"{name}: a beat waits, then leaves"] = waited & axi.transfer(channel)
        self.covers["replies: a beat waits through a soft reset"] = (
            delay_flag(m, axi.stalled(replies) & egress.abort) & replies.valid
        )
        for fault in Fault:
            self.covers[f"tiles: a row has fault {fault.name}"] = (
                egress.statuses.valid & (egress.statuses.p.fault == fault)
                if fault == Fault.ABORTED
                else (rows := self._blocks["intake"].rows).valid & (rows.p.fault == fault)
            )

        # A softmax-only core's last pass is the longer one, so the queue is proved for both.
        longest = READ_LATENCY + SoftmaxOutputPass.LATENCY
        idle = Signal(range(longest + 2))
        overdue = idle == longest + 1
        with m.If(egress.room):
            m.d.sync += idle.eq(0)
        with m.Elif(~overdue):
            m.d.sync += idle.eq(idle + 1)
        probs, ends = egress.probs.valid, egress.row_end.valid
        self.claims["outflow: stops soon after room is withdrawn"] = ~(overdue & (probs | ends))
        self.claims["outflow: a status never meets a beat"] = ~(probs & ends)
        self.covers["queue: room is withdrawn for long"] = overdue

    def _rows(self, m: Module) -> None:
        """Each row passes these places in order. None invents a row, so no table is overrun."""
        b, most = self._blocks, self._sizes.rows_in_flight
        places = {
            "claim": b["datapath"].claim_row,
            "intake": b["intake"].rows.valid,
            "maximum": b["maximum"].maximum.valid,
            "logits": _ends_row(b["logits"].output),
            "exponential": _ends_row(b["exponential"].output),
            "energy": b["exponential"].energy.valid,
            "normaliser": b["normaliser"].tickets.valid,
            "amplitudes": _ends_row(b["amplitudes"].output),
            "marking": _ends_row(b["marking"].output),
            "totals": b["marking"].totals.valid,
            "share": b["share"].shares.valid,
            "recurrence": b["recurrence"].done,
            "coefficients": b["coefficients"].tickets.valid,
            "marked": _ends_row(b["marked"].output),
            "output": b["output"].row_end.valid,
        }
        # Beyond neighbours: the spans for which some table holds a row's entry.
        spans = [
            ("claim", "output"),
            ("intake", "logits"),
            ("exponential", "normaliser"),
            ("exponential", "amplitudes"),
            ("marking", "marked"),
            ("intake", "recurrence"),
            ("intake", "coefficients"),
            ("intake", "marked"),
            ("intake", "output"),
        ]
        order, levels = list(places), {}
        # The slack queue must have had time to pass a row on before its ticket comes.
        places["settled"] = delay_flag(m, places["marking"], READ_LATENCY + 1)
        for first, second in [*pairwise(order), *spans, ("settled", "coefficients")]:
            put, take = places[first], places[second]
            rows = levels[first, second] = balance(m, put, take, most=most)
            self.claims[f"order: {first} to {second}"] = rows.any() | ~take
            self.claims[f"fit: {first} to {second}"] = rows + put <= most
            self.covers[f"drain: {first} to {second}"] = take & (rows == most)
        for first, second in spans:
            links = pairwise(order[order.index(first) : order.index(second) + 1])
            total = sum(levels[link] for link in links)
            self.claims[f"sum: {first} to {second}"] = levels[first, second] == total

        intake = b["intake"]
        index = count(m, intake.rows.valid, len(intake.rows.p.index))
        self.claims |= {
            "intake: rows are numbered in turn": ~intake.rows.valid
            | (intake.rows.p.index == index),
            "intake: a record marks each last beat": intake.rows.valid == _ends_row(intake.logits),
            "intake: a row is claimed only with room": intake.row_room | ~intake.claim_row,
        }

    def _dividers(self, m: Module) -> None:
        for name, jobs in (("share", 1), ("coefficients", 2)):
            divider, most = self._blocks[f"{name}_divider"], jobs * self._sizes.rows_in_flight
            put, take = divider.input.valid, divider.output.valid
            level = balance(m, put, take, most=most)
            self.claims |= {
                f"{name}: its divider holds no more than its rows": level <= most,
                f"{name} divider: each quotient was asked for": level.any() | ~take,
                f"dividers: that of {name} has a fixed delay": fixed_delay(
                    m, put, take, level, divider.latency
                ),
            }
            self.covers[f"dividers: that of {name} answers"] = take

    def _beats(self, m: Module) -> None:
        depth = self._sizes.buffer_beats
        for name, slack, cycles in (
            ("logits", 0, 1),
            ("amplitudes", 0, READ_LATENCY + ExponentialPass.LATENCY),
            ("marked", self._sizes.slack_beats, READ_LATENCY + MarkingPass.LATENCY),
        ):
            buffer, places = self._blocks[name], depth + slack
            beats = buffer.input
            coming = balance(m, buffer.claim, beats.valid, most=places)
            held = balance(m, beats.valid, buffer.issue, most=places)
            self.claims |= {
                f"into {name}: a beat is claimed only with room": buffer.room | ~buffer.claim,
                f"into {name}: each beat was claimed": coming.any() | ~beats.valid,
                f"into {name}: a gap follows each row": ~(
                    delay_flag(m, _ends_row(beats)) & beats.valid
                ),
                f"delay to {name}: it is fixed": fixed_delay(
                    m, buffer.claim, beats.valid, coming, cycles
                ),
                f"credit of {name}: claims do not outrun it": coming <= places,
            }
            self.covers[f"{name}: a full buffer is read"] = buffer.issue & (held == places)

        # Only with slack can a buffer take a row that its addresses cannot tell from a shorter.
        beats, length = self._blocks["marked"].input, Signal(range(depth + 1))
        with m.If(beats.valid):
            m.d.sync += length.eq((length + 1) * ~beats.p.last)
        self.claims["length: no row exceeds the last buffer's memory"] = length < depth

    def _tile_ends(self, m: Module) -> None:
        """Follow the flag that ends a reply through the tables that carry it."""
        rows, flags = self._blocks["intake"].rows, Signal(self._sizes.rows_in_flight)
        at = count(m, rows.valid, len(rows.p.index))
        with m.If(rows.valid):
            m.d.sync += flags.bit_select(at, 1).eq(rows.p.ends_tile)
        tickets, ends = self._blocks["coefficients"].tickets, self._blocks["output"].row_end
        marked = self._blocks["marked"]
        for name, valid, flag in (
            ("coefficients", tickets.valid, tickets.p.end.ends_tile),
            ("marked", _ends_row(marked.output), marked.ticket.end.ends_tile),
            ("output", ends.valid, ends.p.ends_tile),
        ):
            expected = flags.bit_select(count(m, valid, len(rows.p.index)), 1)
            self.claims[f"tile end: right after {name}"] = ~valid | (flag == expected)
        self.covers["tiles: a reply ends"] = ends.valid & ends.p.ends_tile


def _ends_row(beats: Any) -> Any:
    return beats.valid & beats.p.last
